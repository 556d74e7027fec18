//! Tiny random checkpoints in the Hugging Face layout. They load in milliseconds and write gibberish.

mod tokenizer;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

pub use tokenizer::{BOS, EOS, VOCABULARY, byte_token};

pub const CHAT_TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>\
    {{ message.content.strip() }}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}";
const WEIGHTS: &str = "model.safetensors";

#[derive(Clone)]
pub struct Weights {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub struct TinyModel {
    folder: PathBuf,
    _root: TempDir,
}

/// The folder of a checkpoint that `transformers` wrote, and whose outputs are recorded.
pub fn recorded_model(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/tiny").join(name)
}

impl TinyModel {
    /// A copy of [`recorded_model`] that a test may modify.
    pub fn recorded(name: &str) -> Self {
        Self::copy_of(name, &recorded_model(name))
    }

    /// A copy of an adapter that `peft` wrote. Its config names a base that the copy cannot find.
    pub fn adapter(name: &str) -> Self {
        let adapter = Self::copy_of(name, &recorded_model("../adapters").join(name));
        adapter.set("adapter_config.json", "base_model_name_or_path", json!("/absent"));
        adapter
    }

    /// A LoRA adapter with random factors, for every projection of the model in `base` but its routed experts'.
    pub fn lora(base: &Path, seed: u64, rank: usize) -> Self {
        let (adapter, bytes) = (Self::empty(&format!("lora-{seed}")), fs::read(base.join(WEIGHTS)).unwrap());
        let (mut rng, mut tensors) = (Xoshiro256PlusPlus::seed_from_u64(seed), BTreeMap::new());
        for (name, view) in BTreeMap::from_iter(SafeTensors::deserialize(&bytes).unwrap().tensors()) {
            let is_targeted = name.starts_with("model.") && name.contains("_proj") && !name.contains(".experts.");
            let (true, &[rows, columns]) = (is_targeted, view.shape()) else { continue };
            for (side, shape) in [("A", vec![rank, columns]), ("B", vec![rows, rank])] {
                let values = (0..shape.iter().product()).map(|_| rng.random_range(-0.2..0.2)).collect();
                let name = format!("base_model.model.{}.lora_{side}.weight", name.trim_end_matches(".weight"));
                tensors.insert(name, Weights { shape, values });
            }
        }
        adapter.write_tensors("adapter_model.safetensors", &tensors);
        let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "base_model_name_or_path": base});
        adapter.write("adapter_config.json", config.to_string());
        adapter
    }

    /// A copy of a Decision 2.0 package whose answers are recorded, or of the `base` of the one that is an `adapter`.
    pub fn decision(name: &str) -> Self {
        Self::copy_of(name, &recorded_model("../decision").join(name))
    }

    fn copy_of(name: &str, folder: &Path) -> Self {
        let model = Self::empty(name);
        copy_folder(folder, &model.folder);
        model
    }

    /// A Llama with awkward sizes: none is a multiple of a kernel's tile, and `head_dim` is not `hidden_size / heads`.
    pub fn llama(seed: u64) -> Self {
        Self::llama_of(seed, 40, 72)
    }

    /// A Llama whose rows divide into groups of 32, as int4 needs.
    pub fn wide_llama(seed: u64) -> Self {
        Self::llama_of(seed, 64, 96)
    }

    fn llama_of(seed: u64, hidden: usize, wide: usize) -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": hidden,
            "intermediate_size": wide, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 16, "max_position_embeddings": 2048, "tie_word_embeddings": true, "eos_token_id": EOS,
        });
        let mut shapes = vec![
            ("model.embed_tokens.weight".into(), vec![VOCABULARY, hidden]),
            ("model.norm.weight".into(), vec![hidden]),
        ];
        for layer in 0..2 {
            let modules = [
                ("input_layernorm", vec![hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![64, hidden]),
                ("self_attn.k_proj", vec![32, hidden]),
                ("self_attn.v_proj", vec![32, hidden]),
                ("self_attn.o_proj", vec![hidden, 64]),
                ("mlp.gate_proj", vec![wide, hidden]),
                ("mlp.up_proj", vec![wide, hidden]),
                ("mlp.down_proj", vec![hidden, wide]),
            ];
            shapes.extend(modules.map(|(module, shape)| (format!("model.layers.{layer}.{module}.weight"), shape)));
        }
        let model = Self::new(&format!("tiny-{seed}"), seed, &config, shapes, tokenizer::causal());
        let tokens = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": CHAT_TEMPLATE});
        model.write("tokenizer_config.json", tokens.to_string());
        model
    }

    pub fn cross_encoder(seed: u64) -> Self {
        let config = json!({
            "architectures": ["BertForSequenceClassification"], "vocab_size": VOCABULARY, "hidden_size": 24,
            "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "id2label": {"0": "score"},
        });
        let mut shapes: Vec<_> = [("word", VOCABULARY), ("position", 512), ("token_type", 2)]
            .map(|(table, rows)| (format!("bert.embeddings.{table}_embeddings.weight"), vec![rows, 24]))
            .into();
        let mut biased = |module: String, shape: Vec<usize>| {
            shapes.extend([(format!("{module}.bias"), vec![shape[0]]), (format!("{module}.weight"), shape)]);
        };
        biased("bert.embeddings.LayerNorm".into(), vec![24]);
        biased("bert.pooler.dense".into(), vec![24, 24]);
        biased("classifier".into(), vec![1, 24]);
        for layer in 0..2 {
            let module = |name| format!("bert.encoder.layer.{layer}.{name}");
            for name in ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
            {
                biased(module(name), vec![24, 24]);
            }
            biased(module("intermediate.dense"), vec![40, 24]);
            biased(module("output.dense"), vec![24, 40]);
            biased(module("attention.output.LayerNorm"), vec![24]);
            biased(module("output.LayerNorm"), vec![24]);
        }
        Self::new(&format!("reward-{seed}"), seed, &config, shapes, tokenizer::pair())
    }

    fn empty(name: &str) -> Self {
        let root = TempDir::new().unwrap();
        let model = Self { folder: root.path().join(name), _root: root };
        fs::create_dir(model.path()).unwrap();
        model
    }

    fn new(name: &str, seed: u64, config: &Value, shapes: Vec<(String, Vec<usize>)>, tokenizer: Value) -> Self {
        let model = Self::empty(name);
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let tensors = shapes.into_iter().map(|(name, shape)| {
            let centre = if name.to_lowercase().ends_with("norm.weight") { 1.0 } else { 0.0 };
            let values = (0..shape.iter().product()).map(|_| centre + rng.random_range(-0.3..0.3)).collect();
            (name, Weights { shape, values })
        });
        model.write_tensors(WEIGHTS, &tensors.collect());
        model.write("config.json", config.to_string());
        model.write("tokenizer.json", tokenizer.to_string());
        model
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// The folder's path as a string, which is how commands and requests name a model.
    pub fn name(&self) -> &str {
        self.folder.to_str().unwrap()
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.folder.join(file), content).unwrap();
    }

    /// Sets one field of a JSON file.
    pub fn set(&self, file: &str, field: &str, value: Value) {
        let mut json: Value =
            fs::read(self.folder.join(file)).map_or(json!({}), |text| serde_json::from_slice(&text).unwrap());
        json[field] = value;
        self.write(file, json.to_string());
    }

    pub fn tensors(&self) -> BTreeMap<String, Weights> {
        self.tensors_in(WEIGHTS)
    }

    pub fn tensors_in(&self, file: &str) -> BTreeMap<String, Weights> {
        let bytes = fs::read(self.folder.join(file)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let tensors = file.iter().map(|(name, view)| {
            let values = view.data().as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
            (name.to_owned(), Weights { shape: view.shape().to_vec(), values })
        });
        tensors.collect()
    }

    pub fn write_tensors(&self, file: &str, tensors: &BTreeMap<String, Weights>) {
        let bytes: Vec<Vec<u8>> = tensors
            .values()
            .map(|weights| weights.values.iter().flat_map(|value| value.to_le_bytes()).collect())
            .collect();
        let views = tensors
            .iter()
            .zip(&bytes)
            .map(|((name, weights), bytes)| (name, TensorView::new(Dtype::F32, weights.shape.clone(), bytes).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap());
    }

    pub fn change_tensor(&self, name: &str, change: impl FnOnce(&mut Weights)) {
        let mut tensors = self.tensors();
        change(tensors.get_mut(name).unwrap());
        self.write_tensors(WEIGHTS, &tensors);
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match (entry.path(), to.join(entry.file_name())) {
            (from, to) if from.is_dir() => copy_folder(&from, &to),
            (from, to) => drop(fs::copy(from, to).unwrap()),
        }
    }
}

/// Splits a folder's one weights file into two shards with an index, and returns their names.
pub fn shard(folder: &Path) -> [&'static str; 2] {
    let names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let bytes = fs::read(folder.join(WEIGHTS)).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let mut map = BTreeMap::new();
    for (shard, half) in names.into_iter().zip(tensors.chunks(tensors.len().div_ceil(2))) {
        map.extend(half.iter().map(|(name, _)| (name, shard)));
        fs::write(folder.join(shard), safetensors::serialize(half.to_vec(), None).unwrap()).unwrap();
    }
    fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": map}).to_string()).unwrap();
    fs::remove_file(folder.join(WEIGHTS)).unwrap();
    names
}

/// Multiplies one bf16 tensor of a folder's weights file, in place.
pub fn scale_tensor(folder: &Path, name: &str, factor: f32) {
    let mut bytes = fs::read(folder.join(WEIGHTS)).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    let (start, end) = metadata.info(name).unwrap().data_offsets;
    for element in bytes[8 + header..][start..end].as_chunks_mut().0 {
        let scaled = f32::from_bits(u32::from(u16::from_le_bytes(*element)) << 16) * factor;
        *element = ((scaled.to_bits() >> 16) as u16).to_le_bytes();
    }
    fs::write(folder.join(WEIGHTS), bytes).unwrap();
}
