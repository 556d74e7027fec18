use gauntlet_testkit::TinyModel;
use serde_json::json;

use super::*;

fn rejection(model: &TinyModel) -> Error {
    Checkpoint::open(model.path()).unwrap_err()
}

/// Whether the model is refused as unsupported, with a reason that names `cause`.
fn is_unsupported(model: &TinyModel, cause: &str) -> bool {
    matches!(rejection(model), Error::Unsupported(reason) if reason.contains(cause))
}

fn compressed(weights: serde_json::Value) -> serde_json::Value {
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}})
}

#[test]
fn tied_embeddings_need_no_head_and_untied_ones_do() {
    let model = TinyModel::llama(1);
    assert!(Checkpoint::open(model.path()).is_ok());
    model.set("config.json", "tie_word_embeddings", json!(false));
    assert!(
        matches!(rejection(&model), Error::Tensor { name, problem } if name == "lm_head.weight" && problem.contains(WEIGHTS_FILE))
    );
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
    fs::remove_file(model.path().join(WEIGHTS_FILE)).unwrap();

    let values = Checkpoint::open(model.path()).unwrap().tensor(name).unwrap().to_vec();
    assert!(values.iter().all(|&value| value == 2.0), "{values:?}");
}

#[test]
fn a_missing_shard_is_named() {
    let model = TinyModel::llama(1);
    let [_, second] = gauntlet_testkit::shard(model.path());
    assert!(Checkpoint::open(model.path()).is_ok());
    fs::remove_file(model.path().join(second)).unwrap();
    assert!(matches!(rejection(&model), Error::MissingFile(file) if file == second));
}

#[test]
fn an_index_cannot_reach_outside_the_folder() {
    let (model, other) = (TinyModel::llama(1), TinyModel::llama(2));
    let outside = other.path().join(WEIGHTS_FILE);
    fs::remove_file(model.path().join(WEIGHTS_FILE)).unwrap();
    model.write(WEIGHTS_INDEX, json!({"weight_map": {"model.norm.weight": outside}}).to_string());
    assert!(matches!(rejection(&model), Error::MissingFile(file) if Path::new(&file) == outside));
}

#[test]
fn a_file_cut_anywhere_is_reported_as_truncated() {
    let model = TinyModel::llama(1);
    let whole = fs::read(model.path().join(WEIGHTS_FILE)).unwrap();
    for length in [0, 5, 8, 100, whole.len() / 2, whole.len() - 1] {
        model.write(WEIGHTS_FILE, &whole[..length]);
        let error = rejection(&model);
        assert!(
            matches!(&error, Error::Truncated { file, actual, .. } if file == WEIGHTS_FILE && *actual == length as u64),
            "{error}"
        );
    }
}

#[test]
fn a_bad_config_is_rejected_by_its_field() {
    for (field, value, named) in [
        ("architectures", json!(["MambaForCausalLM"]), &["MambaForCausalLM"][..]),
        ("architectures", json!(["BertForCausalLM"]), &["BertForCausalLM"]),
        ("model_type", json!("granite"), &["model_type", "granite", "LlamaForCausalLM"]),
        ("is_causal", json!(false), &["is_causal", "false"]),
        ("hidden_act", json!("mish"), &["hidden_act", "mish"]),
        ("partial_rotary_factor", json!(0.5), &["partial_rotary_factor", "0.5"]),
        ("vocab_size", json!(null), &["vocab_size"]),
        ("rope_scaling", json!({"type": "longrope"}), &["rope_scaling.rope_type", "longrope"]),
        ("rope_scaling", json!({"rope_type": "linear"}), &["rope_scaling.factor"]),
        ("rope_scaling", json!("yarn"), &["rope_scaling", "yarn"]),
        ("hidden_size", json!("wide"), &["config.json", "hidden_size", "wide"]),
        ("hidden_size", json!(48), &["[262, 40]", "[262, 48]"]),
        ("num_attention_heads", json!(0), &["num_attention_heads", "0"]),
        ("num_key_value_heads", json!(3), &["num_attention_heads", "3"]),
        ("num_hidden_layers", json!(1_000_000_000), &["num_hidden_layers", "1024"]),
        ("rope_scaling", json!({"rope_type": "spiral"}), &["rope_type", "spiral"]),
        ("rope_parameters", json!({"rope_type": "spiral"}), &["rope_type", "spiral"]),
        ("eos_token_id", json!("</s>"), &["eos_token_id", "</s>"]),
        ("quantization_config", json!({"quant_method": "awq"}), &["awq"]),
        ("quantization_config", compressed(json!({"type": "float", "num_bits": 4})), &["4-bit float"]),
        ("quantization_config", compressed(json!({"strategy": "group", "group_size": 0})), &["group_0", "strategy"]),
    ] {
        let model = TinyModel::llama(1);
        model.set("config.json", field, value);
        let error = rejection(&model).to_string();
        assert!(named.iter().all(|name| error.contains(name)), "{field}: {error}");
    }
}

#[test]
fn weights_in_another_form_are_explained() {
    for (file, expected) in [("pytorch_model.bin", "pickle"), ("model.gguf", "GGUF")] {
        let model = TinyModel::llama(1);
        fs::rename(model.path().join(WEIGHTS_FILE), model.path().join(file)).unwrap();
        assert!(is_unsupported(&model, expected), "{}", rejection(&model));
    }
    let model = TinyModel::llama(1);
    model.write(WEIGHTS_FILE, "version https://git-lfs.github.com/spec/v1\n");
    assert!(matches!(rejection(&model), Error::Malformed { problem, .. } if problem.contains("git lfs pull")));
}

fn norm(checkpoint: &Checkpoint) -> Vec<f32> {
    checkpoint.tensor("model.norm.weight").unwrap().to_vec()
}

#[test]
fn a_single_file_wins_over_an_older_index_with_or_without_its_shards() {
    let (model, newer) = (TinyModel::llama(1), TinyModel::llama(2));
    let shards = gauntlet_testkit::shard(model.path());
    let older = norm(&Checkpoint::open(model.path()).unwrap());
    model.write_tensors(WEIGHTS_FILE, &newer.tensors());
    model.set("config.json", WEIGHTS_FIELD, json!(WEIGHTS_INDEX));
    assert_eq!(norm(&Checkpoint::open(model.path()).unwrap()), older);
    model.set("config.json", WEIGHTS_FIELD, json!(null));
    for shard in shards {
        let checkpoint = Checkpoint::open(model.path()).unwrap();
        assert_eq!(norm(&checkpoint), newer.tensors()["model.norm.weight"].values);
        assert!(matches!(&checkpoint.listing().warnings[..], [warning] if warning.contains(WEIGHTS_INDEX)));
        fs::remove_file(model.path().join(shard)).unwrap();
    }
    assert!(Checkpoint::open(model.path()).is_ok());
}

#[test]
fn weights_that_the_config_has_no_place_for_are_refused_by_name() {
    let unused = |model: &TinyModel| match Checkpoint::open(model.path()) {
        Err(Error::Unused(names)) => names,
        other => panic!("{:?}", other.map(drop)),
    };
    let mislabelled = TinyModel::recorded("qwen2");
    mislabelled.set("config.json", "architectures", json!(["LlamaForCausalLM"]));
    mislabelled.set("config.json", "model_type", json!("llama"));
    assert!(unused(&mislabelled).starts_with("model.layers.0.self_attn.k_proj.bias, "));

    let shortened = TinyModel::llama(1);
    shortened.set("config.json", "num_hidden_layers", json!(1));
    assert!(unused(&shortened).starts_with("model.layers.1.") && unused(&shortened).ends_with(" 3 more"));

    for name in ["lm_head.bias", "score.weight", "model.layers.0.mlp.up_proj.lora_A.weight"] {
        let (model, mut tensors) = (TinyModel::llama(1), TinyModel::llama(1).tensors());
        tensors.insert(name.into(), tensors["model.norm.weight"].clone());
        model.write_tensors(WEIGHTS_FILE, &tensors);
        assert_eq!(unused(&model), name);
    }
}

#[test]
fn buffers_and_a_value_head_are_harmless_and_the_head_is_named() {
    let (model, mut tensors) = (TinyModel::llama(1), TinyModel::llama(1).tensors());
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"] {
        tensors.insert(name.into(), tensors["model.norm.weight"].clone());
    }
    model.write_tensors(WEIGHTS_FILE, &tensors);
    let warnings = Checkpoint::open(model.path()).unwrap().listing().warnings.clone();
    assert!(matches!(&warnings[..], [warning] if warning.ends_with(": v_head.summary.weight")), "{warnings:?}");
}

#[test]
fn names_that_trainers_wrap_or_shorten_give_the_same_weights() {
    let renames: [fn(&str) -> String; 7] = [
        |name| format!("_orig_mod.{name}"),
        |name| format!("base_model.model.{name}"),
        |name| format!("module._orig_mod.{name}"),
        |name| format!("pretrained_model.{name}"),
        |name| name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
        |name| name.replace("model.", ""),
        |name| name.replace("model.embed_tokens", "lm_head"),
    ];
    let clean = TinyModel::llama(1).tensors();
    for (rename, is_sharded) in renames.into_iter().flat_map(|rename| [(rename, false), (rename, true)]) {
        let model = TinyModel::llama(1);
        model.write_tensors(WEIGHTS_FILE, &clean.iter().map(|(name, values)| (rename(name), values.clone())).collect());
        model.set("config.json", "architectures", json!(["LlamaModel"]));
        _ = is_sharded.then(|| gauntlet_testkit::shard(model.path()));
        let checkpoint = Checkpoint::open(model.path()).unwrap();
        assert!(clean.iter().all(|(name, weights)| checkpoint.tensor(name).unwrap().to_vec() == weights.values));
        assert_eq!(
            (checkpoint.network().matrices().count(), &*checkpoint.architecture().name),
            (15, "LlamaForCausalLM")
        );
    }
}

#[test]
fn an_auto_map_is_ignored_on_a_known_architecture_and_explains_an_unknown_one() {
    let model = TinyModel::llama(1);
    model.set("config.json", "auto_map", json!({"AutoModelForCausalLM": "mine.Model"}));
    assert_eq!(Checkpoint::open(model.path()).unwrap().listing().warnings.len(), 1);
    model.set("config.json", "architectures", json!(["MyForCausalLM"]));
    assert!(is_unsupported(&model, "mine.Model"));
}

#[test]
fn a_merged_model_may_keep_its_adapters_config() {
    let model = TinyModel::llama(1);
    model.write(ADAPTER_CONFIG, "{}");
    assert!(Checkpoint::open(model.path()).is_ok());
    model.write(ADAPTER_WEIGHTS, "");
    assert!(matches!(Checkpoint::open(model.path()), Err(Error::Unsupported(_))));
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
    let Error::Malformed { problem, .. } = rejection(&model) else { panic!("{}", rejection(&model)) };
    assert!(problem.starts_with("rope_scaling") && problem.contains("rope_theta"), "{problem}");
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
    assert!(is_unsupported(&model, &(FORMAT_VERSION + 1).to_string()));
}
