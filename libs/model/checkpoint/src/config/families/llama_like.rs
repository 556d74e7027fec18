//! The parts of a decoder that names its config fields and its tensors as Llama does.

use serde::de::DeserializeOwned;

use super::{ConfigFields, Parsed, decoder_head};
use crate::config::rope::{self, RopeAndContext};
use crate::{
    Activation, AttentionParams, Decoder, DecoderLayer, Dense, Error, FeedForward, Heads, Mixer, Mlp, Network, Norm,
    NormKind, Rope, SelfAttention,
};

/// The names of an MLP's gate, up and down projections.
pub const MLP_MATRICES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The fields that all such families share. Its methods build Llama's parts, which a family may then change.
pub struct LlamaLike<'a> {
    pub config: ConfigFields<'a>,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: Heads,
    pub rope: Rope,
    context: usize,
    pub epsilon: f32,
    pub norm_kind: NormKind,
    pub tied_by_default: bool,
}

/// Which of attention's projections have a bias.
#[derive(Clone, Copy, Default)]
pub struct Biases {
    pub qkv: bool,
    pub out: bool,
}

impl Biases {
    /// Reads `attention_bias`, which applies to every projection.
    pub fn read(config: ConfigFields<'_>) -> Result<Self, Error> {
        config.flag("attention_bias", false).map(|bias| Self { qkv: bias, out: bias })
    }
}

impl<'a> LlamaLike<'a> {
    /// With no `head_dim` and no `default_head_size`, the heads divide the hidden size.
    pub fn read(config: ConfigFields<'a>, default_head_size: Option<usize>) -> Result<Self, Error> {
        Self::with_rope(config, default_head_size, rope::parse)
    }

    /// `read_rope` is given the config, the head size and the context length.
    pub fn with_rope(
        config: ConfigFields<'a>,
        default_head_size: Option<usize>,
        read_rope: impl FnOnce(ConfigFields<'a>, usize, usize) -> Result<RopeAndContext, Error>,
    ) -> Result<Self, Error> {
        let hidden = config.size("hidden_size", None)?;
        let intermediate = config.size("intermediate_size", config.get("moe_intermediate_size")?)?;
        config.only("is_causal", true)?;
        let queries = config.size("num_attention_heads", None)?;
        let keys = config.size("num_key_value_heads", Some(queries))?;
        config.multiple("num_attention_heads", queries, keys)?;
        let size = config.head_size(config.size("head_dim", default_head_size.or(Some(hidden / queries)))?)?;
        let (rope, context) = read_rope(config, size, config.size("max_position_embeddings", Some(2048))?)?;
        Ok(Self {
            config,
            hidden,
            intermediate,
            heads: Heads { queries, keys, size },
            rope,
            context,
            epsilon: config.positive("rms_norm_eps", Some(1e-6))?,
            norm_kind: NormKind::Rms,
            tied_by_default: false,
        })
    }

    pub fn depth(&self) -> Result<usize, Error> {
        self.config.layers("num_hidden_layers")
    }

    pub fn activation(&self) -> Result<Activation, Error> {
        self.config.activation("hidden_act", Activation::Silu)
    }

    /// Each layer's sliding window. If the config has no `layer_types`, `slides` says which layers have one.
    pub fn windows(&self, slides: impl Fn(usize) -> Result<bool, Error>) -> Result<Vec<Option<usize>>, Error> {
        let window = self.config.unless_null("sliding_window", |field| self.config.size(field, Some(4096)))?;
        let sliding = self.layers_of_type("sliding_attention", slides)?;
        Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Whether each layer is of `kind` rather than full attention. If the config has no `layer_types`, `usual` decides.
    pub fn layers_of_type(&self, kind: &str, usual: impl Fn(usize) -> Result<bool, Error>) -> Result<Vec<bool>, Error> {
        let Some(kinds) = self.for_each_layer::<String>("layer_types")? else {
            return (0..self.depth()?).map(usual).collect();
        };
        let is_of_kind = |stated: &String| match stated.as_str() {
            "full_attention" => Ok(false),
            other if other == kind => Ok(true),
            other => Err(self.config.unsupported("layer_types", other, format_args!("full_attention or {kind}"))),
        };
        kinds.iter().map(is_of_kind).collect()
    }

    /// Reads a list that must have one entry for each layer.
    pub fn for_each_layer<T: DeserializeOwned>(&self, field: &str) -> Result<Option<Vec<T>>, Error> {
        match (self.config.get::<Vec<T>>(field)?, self.depth()?) {
            (Some(list), layers) if list.len() != layers => {
                Err(self.config.invalid(field, format_args!(" has {} entries for {layers} layers", list.len())))
            }
            (list, _) => Ok(list),
        }
    }

    pub fn norm(&self, layer: usize, name: &str, size: usize) -> Norm {
        Norm { module: module(layer, name), size, kind: self.norm_kind, epsilon: self.epsilon }
    }

    pub fn attention(&self, layer: usize, biases: Biases, window: Option<usize>) -> SelfAttention {
        let Self { heads, hidden, .. } = *self;
        let projection = |(name, count)| Dense::new(module(layer, name), count * heads.size, hidden).biased(biases.qkv);
        let qkv =
            [("self_attn.q_proj", heads.queries), ("self_attn.k_proj", heads.keys), ("self_attn.v_proj", heads.keys)];
        SelfAttention {
            heads,
            qkv: qkv.map(projection).into(),
            output_gate: false,
            head_norms: None,
            rope: Some(self.rope.clone()),
            params: AttentionParams { window, ..AttentionParams::plain(heads) },
            out: Dense::new(module(layer, "self_attn.o_proj"), hidden, heads.queries * heads.size).biased(biases.out),
        }
    }

    /// Attention with a norm on each query and key head.
    pub fn normed_attention(&self, layer: usize, biases: Biases, window: Option<usize>) -> SelfAttention {
        let head_norms = ["self_attn.q_norm", "self_attn.k_norm"].map(|name| self.norm(layer, name, self.heads.size));
        SelfAttention { head_norms: Some(head_norms), ..self.attention(layer, biases, window) }
    }

    pub fn mlp(&self, layer: usize, activation: Activation, bias: bool) -> Mlp {
        self.gated_mlp(&module(layer, "mlp"), MLP_MATRICES, self.intermediate, activation, bias)
    }

    pub fn gated_mlp(&self, parent: &str, names: [&str; 3], width: usize, activation: Activation, bias: bool) -> Mlp {
        let dense = |name, rows, columns| Dense::new(format!("{parent}.{name}"), rows, columns).biased(bias);
        Mlp {
            gate: Some(dense(names[0], width, self.hidden)),
            up: dense(names[1], width, self.hidden),
            activation,
            down: dense(names[2], self.hidden, width),
        }
    }

    /// A layer with a norm before each part, and none after.
    pub fn layer(&self, layer: usize, mixer: Mixer, feed_forward: FeedForward) -> DecoderLayer {
        DecoderLayer {
            before_mixer: self.norm(layer, "input_layernorm", self.hidden),
            mixer,
            after_mixer: None,
            before_feed_forward: self.norm(layer, "post_attention_layernorm", self.hidden),
            feed_forward,
            after_feed_forward: None,
        }
    }

    pub fn decoder(&self, layers: Vec<DecoderLayer>, labels: Option<usize>) -> Result<Decoder, Error> {
        let embedding = Dense::new("model.embed_tokens", self.config.size("vocab_size", None)?, self.hidden);
        Ok(Decoder {
            embedding_scale: 1.0,
            position_embedding: None,
            layers,
            norm: Norm { module: "model.norm".into(), size: self.hidden, kind: self.norm_kind, epsilon: self.epsilon },
            head: decoder_head(&embedding, labels, self.config.flag("tie_word_embeddings", self.tied_by_default)?),
            logit_scale: 1.0,
            head_activation: None,
            embedding,
        })
    }

    pub fn finish(&self, decoder: Decoder) -> Parsed {
        Parsed { network: Network::Decoder(decoder), context: self.context }
    }
}

pub fn module(layer: usize, name: &str) -> String {
    format!("model.layers.{layer}.{name}")
}
