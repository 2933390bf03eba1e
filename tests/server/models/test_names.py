import pytest

from server.models import ModelError
from server.models.names import ModelName, choose

FILES = {
    "README.md",
    "mmproj-F16.gguf",
    "mmproj-Q5_0.gguf",
    "imatrix.gguf",
    "mtp-m-Q8_0.gguf",
    "m-BF16.gguf",
    "m-IQ4_NL.gguf",
    "m-Q4_0_8_8.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.q2_k.gguf",
    "m_Q3_K_S.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "m-Q6_K-00001-of-00002.gguf",
}
SPLIT = ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a/b.c-GGUF", ModelName("a/b.c-GGUF")),
        (" 'a/b:q4_k_m'\r\n", ModelName("a/b", "Q4_K_M")),
        ("a/b:latest", ModelName("a/b")),
        ("hf.co/a/b:UD-Q4_K_XL", ModelName("a/b", "UD-Q4_K_XL")),
        ("https://huggingface.co/a/b/tree/main", ModelName("a/b")),
        ("https://huggingface.co/a/b/resolve/main/x/m%201.gguf?download=true", ModelName("a/b", file="x/m 1.gguf")),
        ("https://huggingface.co/a/b?not-for-all-audiences=true", ModelName("a/b")),
        ("hf://models/a/b/x/m.gguf", ModelName("a/b", file="x/m.gguf")),
    ],
)
def test_a_name_is_read_as_people_type_or_paste_it(text, name):
    assert ModelName.parse(text) == name


@pytest.mark.parametrize(
    "text", ["", "b", "a/b/c", "../b", "a/..", "a/b:", "a/b:../x", "/models/m.gguf", "a--b/c", "a/b@x%2F..%2Fy"]
)
def test_what_is_no_name_is_refused(text):
    with pytest.raises(ModelError, match="OWNER/REPO"):
        ModelName.parse(text)


@pytest.mark.parametrize(
    ("quant", "parts"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q2_K", ["m.q2_k.gguf"]),
        ("Q3_K_S", ["m_Q3_K_S.gguf"]),
        ("Q8_0", SPLIT),
        *((quant, []) for quant in ("F16", "Q5_0", "Q4_0", "Q4_K", "Q4_NL", "Q6_K")),
    ],
)
def test_a_quant_means_a_whole_model_of_exactly_that_quant(quant, parts):
    assert choose(FILES, ModelName("a/b", quant)) == parts


def test_with_no_quant_the_order_is_llama_servers():
    assert choose(FILES - {"m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"}, ModelName("a/b")) == SPLIT
    assert choose({"imatrix.gguf", "z-Q2_K.gguf", "m-F16.gguf"}, ModelName("a/b")) == ["m-F16.gguf"]


def test_naming_any_part_of_a_split_file_means_all_of_it():
    assert choose(FILES, ModelName("a/b", "Q4_K_M", file=SPLIT[1])) == SPLIT
