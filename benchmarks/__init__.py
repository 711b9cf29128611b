import os

# XLA's partitioner warns at length of each reshard that it makes through the whole array.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
