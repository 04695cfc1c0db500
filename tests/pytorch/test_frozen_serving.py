"""A server's mixed requests need at most two captures a model, and none after the manual's warm-up."""

import random

import pytest
from frozen_support import captures, small_network

torch = pytest.importorskip("torch")
freeze = pytest.importorskip("sparsenn.torch").freeze
pytestmark = pytest.mark.slow
LONGEST = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a tiny BERT and its tokenizer."""
    transformers = pytest.importorskip("transformers")
    path = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "zero", "one"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(**sizes, vocab_size=len(words), max_position_embeddings=LONGEST, num_labels=1)
    transformers.BertForSequenceClassification(config).save_pretrained(path)
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, model_max_length=LONGEST).save_pretrained(path)
    return str(path)


def service(kind, folder, *, is_frozen):
    """Return a function from texts to their vectors or scores."""
    model = getattr(pytest.importorskip("sentence_transformers"), kind)(folder, device="cpu")
    if is_frozen:
        model[0].model = freeze(model[0].model, skip_padding=True)
    if kind == "SentenceTransformer":
        return model.encode
    return lambda texts: model.predict([("one", text) for text in texts])


def requests():
    """Batches of 1 to 40 texts. Some are empty, and some are cut at the model's greatest length."""
    rng = random.Random(0)
    for _ in range(200):
        longest = rng.choice([0, 3, 20, 60])
        batch = rng.choice([1, 1, 2, 3, rng.randint(4, 40)])
        yield [" ".join(rng.choices(["zero", "one"], k=rng.randint(0, longest))) for _ in range(batch)]


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
@pytest.mark.parametrize(("warms_up", "count"), [(False, 2), (True, 0)])
def test_mixed_requests(folder, kind, warms_up, count):
    stock = service(kind, folder, is_frozen=False)
    frozen = service(kind, folder, is_frozen=True)
    if warms_up:
        frozen(["one"])
        frozen(["one", "zero one"])
    before = captures()
    for number, texts in enumerate(requests()):
        found = frozen(texts)
        if number % 10 == 0:
            torch.testing.assert_close(found, stock(texts), rtol=1e-4, atol=2e-5)
    assert captures() - before == count


def test_the_warm_up_for_images():
    frozen = freeze(small_network())
    for shape in [(2, 3, 32, 32), (2, 3, 40, 48), (1, 3, 40, 48)]:
        frozen(torch.zeros(shape))
    before = captures()
    rng = random.Random(0)
    for _ in range(50):
        frozen(torch.randn(rng.choice([1, 2, 5, 16, 20]), 3, rng.randint(8, 100), rng.randint(8, 100)))
    assert captures() == before
