"""TFRecord and ArrayRecord files, and the `tf.train.Example`s in them."""
