//! Synthetic models, which can be timed with no download.

use gauntlet_checkpoint::quantization::Profile;
use serde_json::{Value, json};

use crate::synthetic::{Matrices, Synthetic};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Shape {
    /// 40 layers, hidden 5120, MLP 32768, 32 heads, 8 KV heads of 128, vocabulary 131072
    #[value(name = "mistral-24b")]
    Mistral24b,
    /// One of those layers, with a small vocabulary, to tune its kernels
    #[value(name = "mistral-24b-layer")]
    Mistral24bLayer,
    /// One small layer, to try the command out
    MistralTiny,
    /// 40 layers, 30 of them recurrent, hidden 2048, 8 of 256 experts of width 512, vocabulary 248320
    #[value(name = "qwen3.5-35b-a3b")]
    HybridMoe35b,
}

impl Shape {
    /// Writes a checkpoint without matrices, which the device is to generate.
    pub fn model(self, profile: Profile) -> anyhow::Result<Synthetic> {
        anyhow::ensure!(
            profile != Profile::Auto,
            "--profile: auto chooses by quality, which random weights do not have"
        );
        let config = match self {
            Self::Mistral24b => mistral([40, 5120, 32_768, 32, 8, 128, 131_072, 32_768]),
            Self::Mistral24bLayer => mistral([1, 5120, 32_768, 32, 8, 128, 256, 32_768]),
            Self::MistralTiny => mistral([1, 64, 128, 2, 1, 32, 256, 256]),
            // Its other sizes are the family's defaults.
            Self::HybridMoe35b => json!({
                "architectures": ["Qwen3_5MoeForCausalLM"], "num_hidden_layers": 40, "hidden_size": 2048,
                "intermediate_size": 512, "num_attention_heads": 16, "vocab_size": 248_320,
            }),
        };
        Synthetic::new(&config, Matrices::LeftOut)
    }

    /// As [`Self::model`], for the decoder that scores its candidates. Beside a real shape it is as large as GPT-2.
    pub fn reward_model(self) -> anyhow::Result<Synthetic> {
        let [layers, width, heads, vocabulary, context] = match self {
            Self::MistralTiny => [1, 64, 2, 256, 64],
            _ => [12, 768, 12, 50_257, 1024],
        };
        let config = json!({
            "architectures": ["GPT2ForSequenceClassification"], "num_labels": 1, "n_layer": layers, "n_embd": width,
            "n_head": heads, "vocab_size": vocabulary, "n_positions": context,
        });
        Synthetic::new(&config, Matrices::LeftOut)
    }
}

fn mistral([layers, hidden, wide, heads, key_heads, head_size, vocabulary, context]: [usize; 8]) -> Value {
    json!({
        "architectures": ["MistralForCausalLM"], "num_hidden_layers": layers, "hidden_size": hidden,
        "intermediate_size": wide, "num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": head_size,
        "vocab_size": vocabulary, "max_position_embeddings": context, "sliding_window": null, "rope_theta": 1e8,
    })
}
