"""The live page: a read-only web server, and the page that it serves from `page/`."""
