"""Helpers for the tests of Hugging Face folders."""

from torch_shim.formats import detect


def tensors_in(path):
    return {key: tensor.read() for key, tensor in detect.read(path).tree.items()}


def assert_same_tensors(path, expected_path):
    found, expected = tensors_in(path), tensors_in(expected_path)
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        assert (found[key].dtype, found[key].shape, found[key].tobytes()) == (
            array.dtype,
            array.shape,
            array.tobytes(),
        ), key
