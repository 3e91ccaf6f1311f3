"""The code that runs inside each training process, for any framework. It never imports Ray.

Start at `recorder.py`, which a framework's adapter drives as `adapter.py` describes.
"""
