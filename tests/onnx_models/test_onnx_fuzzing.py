"""Mutated graphs and feeds give an answer or a clear error. CI repeats this with bounds checks in every kernel."""

import os
import random
import warnings

import numpy as np
import pytest
from onnx_support import convolutional, encoder, model_of, normal, onnx, session_of, sparsenn, tokens

pytestmark = pytest.mark.kernels
ROUNDS = 3 * int(os.environ.get("SPARSENN_TEST_EXAMPLES", "40"))
INTEGERS = (-(2**63), -(2**31), -5, -2, -1, 0, 0, 1, 1, 2, 3, 4, 16, 33, 2**31, 2**63 - 1)
SWAPS = ("Add", "Mul", "MatMul", "Gather", "Concat", "Reshape", "Expand", "Conv", "ConvTranspose", "Relu", "Softmax")


def separable():
    """A block of MobileNet, and a few operators whose sizes come from constants."""
    graph = """(float[N, 3, H, W] x) => (float[] y) {
        pads = Constant<value = int64[8] {0, 0, 1, 0, 0, 0, 2, 1}>()
        picks = Constant<value = int64[3] {0, -1, 1}>()
        sizes = Constant<value = int64[2] {5, 9}>()
        padded = Pad(x, pads)
        wide = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(padded, w1, shift)
        active = Relu(wide)
        filtered = Conv<pads = [1, 1, 1, 1], group = 24>(active, w2, shift)
        resized = Resize<mode = "linear", axes = [2, 3]>(filtered, , , sizes)
        y = Gather<axis = 2>(resized, picks)
    }"""
    return model_of(graph, w1=normal(24, 3, 3, 3), w2=normal(24, 1, 3, 3), shift=normal(24))


def change_attribute(graph, dice):
    attributes = [each for node in graph.node for each in node.attribute if each.ints or each.HasField("i")]
    attribute = dice.choice(attributes)
    if not attribute.ints:
        attribute.i = dice.choice(INTEGERS)
    elif dice.random() < 0.2:
        attribute.ints.pop()
    else:
        attribute.ints[dice.randrange(len(attribute.ints))] = dice.choice(INTEGERS)


def add_attribute(graph, dice):
    node = dice.choice([node for node in graph.node if node.op_type.endswith(("Conv", "Transpose", "Pool"))])
    name = dice.choice(("strides", "dilations", "pads", "output_padding"))
    values = [
        dice.choice(INTEGERS) if dice.random() < 0.3 else dice.randint(1, 3) for _ in range(2 + 2 * (name == "pads"))
    ]
    node.attribute.append(onnx.helper.make_attribute(name, values))


def change_tensor(graph, dice):
    tensor = dice.choice([*graph.initializer, *[node.attribute[0].t for node in graph.node if not node.input]])
    array = onnx.numpy_helper.to_array(tensor).copy()
    if array.dtype.kind == "i" and array.size:
        array.flat[dice.randrange(array.size)] = dice.choice(INTEGERS)
    else:
        shape = [dice.choice((size, size, size, 0, 1, size + 1, size // 2)) for size in array.shape]
        array = normal(*dice.choice((shape, shape, shape[1:], [1, *shape])))
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(array), tensor.name))


def rewire(graph, dice):
    position = dice.randrange(1, len(graph.node))
    inputs = graph.node[position].input
    if inputs:
        inputs[dice.randrange(len(inputs))] = dice.choice(graph.node[:position]).output[0]


def swap_operator(graph, dice):
    dice.choice(graph.node).op_type = dice.choice(SWAPS)


def flip_byte(model, dice):
    data = bytearray(model.SerializeToString())
    data[dice.randrange(1000)] = dice.randrange(256)  # among the nodes, which come before the weights
    return bytes(data)


def random_tokens(dice):
    feed = tokens(*[dice.randint(0, 42) for _ in range(dice.randint(1, 3))])
    array = feed[dice.choice(list(feed))]
    if array.size and dice.random() < 0.4:
        array.flat[dice.randrange(array.size)] = dice.choice(INTEGERS)
    return feed


def random_images(dice):
    return {"x": normal(dice.randint(0, 3), 3, dice.choice((1, 2, 4, 8, 11)), dice.choice((0, 2, 6, 10, 18)))}


def answers(source, feeds, skip_padding):
    """Return how many feeds got an answer. An out-of-bounds access would raise `IndexError`."""
    try:
        session = sparsenn.onnx.InferenceSession(source, skip_padding=skip_padding)
    except (ValueError, MemoryError):
        return 0
    count = 0
    for feed in feeds:
        try:
            session.run(None, feed)
        except (ValueError, TypeError, MemoryError):
            continue
        count += 1
    return count


@pytest.mark.parametrize(
    ("build", "draw_feed"), [(encoder, random_tokens), (convolutional, random_images), (separable, random_images)]
)
def test_mutations(build, draw_feed):
    sparsenn.set_memory_limit(2**26)
    original = build()
    session_of(original)
    answered = 0
    for seed in range(ROUNDS):
        dice = random.Random(seed)
        model = onnx.ModelProto.FromString(original.SerializeToString())
        mutations = (change_attribute, add_attribute, change_tensor, rewire, swap_operator)
        for mutate in dice.sample(mutations, dice.choice((0, 1, 1, 1, 2))):
            mutate(model.graph, dice)
        source = flip_byte(model, dice) if dice.random() < 0.15 else model.SerializeToString()
        with warnings.catch_warnings(action="ignore"):
            answered += answers(source, [draw_feed(dice) for _ in range(3)], skip_padding=seed % 2 == 1)
    assert answered > ROUNDS // 4
