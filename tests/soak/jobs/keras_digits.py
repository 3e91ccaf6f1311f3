"""Keras's `fit` on handwritten digits, with validation, checkpoints and a rate cut on plateaus."""

import keras
from common import SCRATCH, digits, scaled
from keras import callbacks, layers

keras.utils.set_random_seed(0)
pictures, labels = digits()
features = layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()
model = keras.Sequential([keras.Input((8, 8, 1)), *features, layers.Dropout(0.4), layers.Dense(10)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(
    pictures.reshape(-1, 8, 8, 1),
    labels,
    batch_size=32,
    epochs=scaled(100),
    validation_split=0.15,
    callbacks=[
        callbacks.ReduceLROnPlateau(factor=0.5, min_lr=1e-5),
        callbacks.ModelCheckpoint(SCRATCH / "best.keras", save_best_only=True),
    ],
    verbose=2,
)
