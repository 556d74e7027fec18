//! Describes what a model computes, and with which tensors. A model family only fills in these types, so validation,
//! the quantizer and the engine need no knowledge of families.

/// The module name of a language model's head, even when it is tied and has no weights of its own.
pub const HEAD_MODULE: &str = "lm_head";

#[derive(Clone, Debug)]
pub enum Network {
    Decoder(Decoder),
    Encoder(Encoder),
}

/// A causal, pre-norm transformer.
#[derive(Clone, Debug)]
pub struct Decoder {
    pub embedding: Dense,
    pub embedding_scale: f32,
    /// Learned positions, which are added to the embedding. Rotary positions belong to each layer's mixer.
    pub position_embedding: Option<Dense>,
    pub layers: Vec<DecoderLayer>,
    pub norm: Norm,
    /// This is `None` when the head is tied to the embedding.
    pub head: Option<Dense>,
    /// A factor on the logits, before their activation.
    pub logit_scale: f32,
    pub head_activation: Option<Activation>,
}

/// A mixer and then a feed-forward part. Each reads the residual stream through a norm, and adds its result to it.
#[derive(Clone, Debug)]
pub struct DecoderLayer {
    pub before_mixer: Norm,
    pub mixer: Mixer,
    /// If present, this normalises the mixer's result before it is added. So does `after_feed_forward`.
    pub after_mixer: Option<Norm>,
    pub before_feed_forward: Norm,
    pub feed_forward: FeedForward,
    pub after_feed_forward: Option<Norm>,
}

/// The part of a layer that carries information between tokens. It has its own positions and its own cache needs.
#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(SelfAttention),
    DeltaNet(DeltaNet),
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Debug)]
pub enum FeedForward {
    Mlp(Mlp),
    Experts(MixtureOfExperts),
}

#[derive(Clone, Debug)]
pub struct SelfAttention {
    pub heads: Heads,
    /// Stacked, these projections give every query head, then the keys, then the values.
    pub qkv: Vec<Dense>,
    /// Whether each query head is followed by a gate of the same size, whose sigmoid multiplies that head's result.
    pub output_gate: bool,
    /// QK norm: one norm for each query head, and one for each key head.
    pub head_norms: Option<[Norm; 2]>,
    pub rope: Option<Rope>,
    pub params: AttentionParams,
    pub out: Dense,
}

/// Gated DeltaNet: a linear attention that keeps a state of fixed size instead of keys and values. The backend's
/// `delta_net` operation has its arithmetic.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    pub shape: DeltaNetShape,
    /// Stacked, these give the queries, the keys and the values, and then the output's gates.
    pub projections: [Dense; 2],
    /// These give each value head's write strength, and then its rate of decay, before their activations.
    pub rates: [Dense; 2],
    /// The names of three tensors: the convolution's weights, and the log of the factor and the bias of each decay.
    pub convolution: String,
    pub log_decay: String,
    pub decay_bias: String,
    pub norm: Norm,
    pub out: Dense,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetShape {
    /// Each key head has one query head, and serves a group of value heads.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// How many tokens the causal convolution reads, including the current one.
    pub taps: usize,
}

impl DeltaNetShape {
    /// The width of the queries, keys and values together, all of which go through the convolution.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_width()
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }
}

/// Each token goes through the few experts that the router scores highest, and their results are weighted and summed.
#[derive(Clone, Debug)]
pub struct MixtureOfExperts {
    pub router: Dense,
    pub routing: Routing,
    /// They all have one shape, and no biases.
    pub experts: Vec<Mlp>,
    pub shared: Option<SharedExpert>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    pub top_k: usize,
    /// Whether the weights are a softmax over the chosen experts alone, rather than over all of them.
    pub renormalised: bool,
}

/// An expert that every token goes through.
#[derive(Clone, Debug)]
pub struct SharedExpert {
    pub mlp: Mlp,
    /// If present, the sigmoid of its one output is the expert's weight.
    pub gate: Option<Dense>,
}

/// A bidirectional transformer.
#[derive(Clone, Debug)]
pub struct Encoder {
    pub embedding: Dense,
    /// Learned positions, which are added to the embedding. Rotary positions belong to each layer.
    pub positions: Option<Dense>,
    /// The position of the first token.
    pub first_position: usize,
    pub segments: Option<Dense>,
    pub embedding_norm: Norm,
    pub heads: Heads,
    pub layers: Vec<EncoderLayer>,
    /// The norm after the last layer.
    pub norm: Option<Norm>,
    /// This is `None` for a backbone, of which only the hidden states are read.
    pub head: Option<Box<EncoderHead>>,
}

/// Attention and then an MLP, each of which adds its result to the residual stream. A norm before a part changes only
/// that part's input (pre-norm), and a norm after it changes the stream itself (post-norm).
#[derive(Clone, Debug)]
pub struct EncoderLayer {
    pub before_attention: Option<Norm>,
    /// Stacked, these projections give the queries, then the keys, then the values.
    pub qkv: Vec<Dense>,
    pub rope: Option<Rope>,
    /// The local window: a token sees only this many positions on each side of its own.
    pub reach: Option<usize>,
    pub attention_out: Dense,
    pub after_attention: Option<Norm>,
    pub before_mlp: Option<Norm>,
    pub mlp: Mlp,
    pub after_mlp: Option<Norm>,
}

/// classifier(norm(activation(dense(the pooled state))))
#[derive(Clone, Debug)]
pub struct EncoderHead {
    pub pooling: EncoderPooling,
    pub dense: Dense,
    pub activation: Activation,
    pub norm: Option<Norm>,
    pub classifier: Dense,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EncoderPooling {
    FirstToken,
    Mean,
}

/// down(activation(up)), or with a gate, down(activation(gate) × up).
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Option<Dense>,
    pub up: Dense,
    pub activation: Activation,
    pub down: Dense,
}

impl Mlp {
    /// A gate is either a matrix of its own, or the first half of an `up` that is twice as wide as `down` reads.
    pub fn is_gated(&self) -> bool {
        self.gate.is_some() || self.up.rows == 2 * self.down.columns
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The angle per position, in radians, for each pair of dimensions. They may cover only the start of a head.
    pub frequencies: Vec<f32>,
    /// A factor on the rotated queries and keys.
    pub magnitude: f32,
    pub query_growth: Option<QueryGrowth>,
}

/// Sharpens attention at far positions: a query is multiplied by 1 + `rate` × ln(1 + ⌊position / `period`⌋).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub queries: usize,
    /// Each key and value head serves a group of query heads.
    pub keys: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionParams {
    /// The factor on each query-key product.
    pub scale: f32,
    /// If set, scaled scores pass through [`Activation::SoftCap`] with this cap.
    pub cap: Option<f32>,
    /// The sliding window: a token sees only this many positions, including its own.
    pub window: Option<usize>,
}

impl AttentionParams {
    pub fn plain(heads: Heads) -> Self {
        Self { scale: 1.0 / (heads.size as f32).sqrt(), cap: None, window: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    /// The approximation of GELU through tanh.
    GeluTanh,
    Relu,
    Tanh,
    /// cap × tanh(x / cap)
    SoftCap(f32),
}

/// A linear layer or an embedding table.
#[derive(Clone, Debug)]
pub struct Dense {
    pub module: String,
    pub rows: usize,
    pub columns: usize,
    pub bias: bool,
    /// This is false for a matrix that is too small or too sensitive to be worth quantizing.
    pub quantizable: bool,
    /// Whether float weights are stored column by column, as in GPT-2's `Conv1D`.
    pub transposed: bool,
}

impl Dense {
    pub(crate) fn new(module: impl Into<String>, rows: usize, columns: usize) -> Self {
        Self { module: module.into(), rows, columns, bias: false, quantizable: true, transposed: false }
    }

    pub(crate) fn biased(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// The language model head that has this embedding's shape, and weights of its own.
    pub(crate) fn untied_head(&self) -> Self {
        Self::new(HEAD_MODULE, self.rows, self.columns)
    }

    pub(crate) fn exact(self) -> Self {
        Self { quantizable: false, ..self }
    }

    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    pub fn bias(&self) -> Option<String> {
        self.bias.then(|| format!("{}.bias", self.module))
    }
}

#[derive(Clone, Debug)]
pub struct Norm {
    pub module: String,
    pub size: usize,
    pub kind: NormKind,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// An RMS norm that multiplies by 1 + weight, as Gemma's does.
    RmsFromOne,
    /// A layer norm, which subtracts the mean first and has a bias.
    Layer,
    LayerWithoutBias,
}

impl Norm {
    pub fn weight(&self) -> String {
        format!("{}.weight", self.module)
    }

    pub fn bias(&self) -> Option<String> {
        (self.kind == NormKind::Layer).then(|| format!("{}.bias", self.module))
    }
}
