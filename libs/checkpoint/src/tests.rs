use gauntlet_testkit::TinyModel;
use serde_json::json;

use super::*;

fn rejection(model: &TinyModel) -> String {
    Checkpoint::open(model.path()).unwrap_err().to_string()
}

fn compressed(weights: serde_json::Value) -> serde_json::Value {
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

#[test]
fn tied_embeddings_need_no_head_and_untied_ones_do() {
    let model = TinyModel::llama(1);
    assert!(Checkpoint::open(model.path()).is_ok());
    model.set("config.json", "tie_word_embeddings", json!(false));
    assert_eq!(rejection(&model), "tensor lm_head.weight is missing from model.safetensors");
}

#[test]
fn the_index_decides_which_shard_a_tensor_comes_from() {
    let model = TinyModel::llama(1);
    let name = "model.norm.weight";
    let mut first = model.tensors();
    let mut second = first.clone();
    first.get_mut(name).unwrap().values.fill(1.0);
    second.get_mut(name).unwrap().values.fill(2.0);
    second.retain(|other, _| other == name);
    model.write_tensors("one.safetensors", &first);
    model.write_tensors("two.safetensors", &second);
    let map: BTreeMap<_, _> =
        first.keys().map(|other| (other, if other == name { "two.safetensors" } else { "one.safetensors" })).collect();
    model.write(WEIGHTS_INDEX, json!({"weight_map": map}).to_string());

    let values = Checkpoint::open(model.path()).unwrap().tensor(name).unwrap().to_vec();
    assert!(values.iter().all(|&value| value == 2.0), "{values:?}");
}

#[test]
fn a_missing_shard_is_named() {
    let model = TinyModel::llama(1);
    let [_, second] = gauntlet_testkit::shard(model.path());
    assert!(Checkpoint::open(model.path()).is_ok());
    fs::remove_file(model.path().join(second)).unwrap();
    assert_eq!(rejection(&model), format!("{second} is missing"));
}

#[test]
fn an_index_cannot_reach_outside_the_folder() {
    let (model, other) = (TinyModel::llama(1), TinyModel::llama(2));
    let outside = other.path().join(WEIGHTS_FILE);
    model.write(WEIGHTS_INDEX, json!({"weight_map": {"model.norm.weight": outside}}).to_string());
    assert_eq!(rejection(&model), format!("{} is missing", outside.display()));
}

#[test]
fn a_file_cut_anywhere_is_reported_as_truncated() {
    let model = TinyModel::llama(1);
    let whole = fs::read(model.path().join(WEIGHTS_FILE)).unwrap();
    for length in [0, 5, 8, 100, whole.len() / 2, whole.len() - 1] {
        model.write(WEIGHTS_FILE, &whole[..length]);
        let error = rejection(&model);
        assert!(error.starts_with(&format!("model.safetensors is truncated: it has {length} bytes")), "{error}");
    }
}

#[test]
fn a_bad_config_is_rejected_by_its_field() {
    for (field, value, expected) in [
        ("architectures", json!(["MambaForCausalLM"]), "the architecture MambaForCausalLM is not supported"),
        ("architectures", json!(["BertForCausalLM"]), "the architecture BertForCausalLM is not supported"),
        (
            "auto_map",
            json!({"AutoModel": "mine.Model"}),
            "needs remote code (config.json has an auto_map to \"mine.Model\")",
        ),
        ("model_type", json!("granite"), "model_type is granite, which is not that of LlamaForCausalLM"),
        ("is_causal", json!(false), "is_causal is false"),
        ("hidden_act", json!("mish"), "hidden_act is mish, and only"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor is 0.5"),
        ("vocab_size", json!(null), "vocab_size is missing"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2}), "rope_scaling.rope_type is dynamic"),
        ("rope_scaling", json!({"rope_type": "linear"}), "rope_scaling.factor is missing"),
        ("rope_scaling", json!("yarn"), "rope_scaling: invalid type"),
        ("hidden_size", json!("wide"), "config.json: hidden_size: invalid type"),
        ("hidden_size", json!(48), "has shape [262, 40], and config.json implies [262, 48]"),
        ("num_attention_heads", json!(0), "num_attention_heads must be from 1"),
        ("num_key_value_heads", json!(3), "num_attention_heads must be a multiple of 3"),
        ("num_hidden_layers", json!(1_000_000_000), "num_hidden_layers must be from 1 to 1024"),
        ("rope_scaling", json!({"rope_type": "spiral"}), "rope_type is spiral"),
        ("rope_parameters", json!({"rope_type": "spiral"}), "rope_type is spiral"),
        ("eos_token_id", json!("</s>"), "eos_token_id: \"</s>\" is not a token id"),
        ("quantization_config", json!({"quant_method": "awq"}), "already quantized, by \"awq\""),
        ("quantization_config", compressed(json!({"type": "float", "num_bits": 4})), "to a 4-bit float"),
        ("quantization_config", compressed(json!({"strategy": "group", "group_size": 0})), "group_0: its strategy"),
    ] {
        let model = TinyModel::llama(1);
        model.set("config.json", field, value);
        let error = rejection(&model);
        assert!(error.contains(expected), "{field}: {error}");
    }
}

#[test]
fn weights_in_another_form_are_explained() {
    for (file, expected) in [("pytorch_model.bin", "pickle"), ("model.gguf", "GGUF")] {
        let model = TinyModel::llama(1);
        fs::rename(model.path().join(WEIGHTS_FILE), model.path().join(file)).unwrap();
        assert!(rejection(&model).contains(expected), "{}", rejection(&model));
    }
    let model = TinyModel::llama(1);
    model.write(WEIGHTS_FILE, "version https://git-lfs.github.com/spec/v1\n");
    assert!(rejection(&model).contains("Git LFS pointer"));
}

#[test]
fn an_adapter_is_told_to_merge_into_its_base() {
    let model = TinyModel::llama(1);
    fs::rename(model.path().join(WEIGHTS_FILE), model.path().join("adapter_model.safetensors")).unwrap();
    model.set(ADAPTER_CONFIG, "base_model_name_or_path", json!("org/base"));
    let expected =
        "it is an adapter, not a whole model: merge it into its base model \"org/base\", and submit only the result";
    assert_eq!(rejection(&model), expected);
    fs::remove_file(model.path().join("config.json")).unwrap();
    assert_eq!(rejection(&model), expected);
}

#[test]
fn an_adapter_beside_whole_weights_is_not_passed_over() {
    let model = TinyModel::llama(1);
    model.write(ADAPTER_CONFIG, "{}");
    assert!(Checkpoint::open(model.path()).is_ok());
    model.write("adapter_model.safetensors", "");
    assert!(rejection(&model).starts_with("it holds an adapter beside the whole weights"));
}

#[test]
fn a_stored_head_counts_though_the_config_ties_it_unless_it_is_a_copy() {
    let model = TinyModel::llama(1);
    let (has_head, mut tensors) =
        (|| Checkpoint::open(model.path()).unwrap().tensor("lm_head.weight").is_ok(), model.tensors());
    tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
    model.write_tensors(WEIGHTS_FILE, &tensors);
    assert!(!has_head());
    model.change_tensor("lm_head.weight", |head| head.values[999] += 1.0);
    assert!(has_head());
}

#[test]
fn rope_scaling_may_not_silently_replace_the_theta_of_rope_parameters() {
    let model = TinyModel::recorded("llama-3");
    model.set("config.json", "rope_scaling", json!({"type": "linear", "factor": 8}));
    assert!(rejection(&model).contains("rope_scaling hides the rope_theta of rope_parameters"));
    model.set("config.json", "rope_theta", json!(500));
    assert!(Checkpoint::open(model.path()).is_ok());
}

#[test]
fn older_spellings_of_a_tensors_name_are_read() {
    let model = TinyModel::cross_encoder(1);
    let name = "bert.embeddings.LayerNorm.weight";
    let expected = model.tensors()[name].values.clone();
    let respell = |name: String| name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
    model.write_tensors(
        WEIGHTS_FILE,
        &model.tensors().into_iter().map(|(name, values)| (respell(name), values)).collect(),
    );
    assert_eq!(Checkpoint::open(model.path()).unwrap().tensor(name).unwrap().to_vec(), expected);
}

#[test]
fn an_artifact_from_a_later_release_is_refused() {
    let model = TinyModel::llama(1);
    model.write(MANIFEST_FILE, json!({"format_version": FORMAT_VERSION + 1}).to_string());
    assert!(rejection(&model).contains("format version 3"));
}
