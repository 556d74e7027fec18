//! Brings a checkpoint's tensors to a device, quantizing them on the way if the profile asks for it.

use std::sync::Arc;

use gauntlet_checkpoint::quantization::Profile;
use gauntlet_checkpoint::{self as checkpoint, Activation, Checkpoint, Dense, Heads, NormKind};

use crate::{Backend, CacheLayout, DeltaNetWeights, ExpertLinears, Linear, LoadError, NormWeights};

pub struct Loader<'a, B> {
    pub backend: &'a Arc<B>,
    checkpoint: Arc<Checkpoint>,
    profile: Profile,
}

pub struct LoadedMlp<B: Backend> {
    /// The up projection, fused with the gate and the activation.
    pub up: B::Matrix,
    pub down: B::Matrix,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a Arc<B>, checkpoint: &Checkpoint, profile: Profile) -> Result<Self, LoadError> {
        Ok(Self {
            backend,
            checkpoint: Arc::new(checkpoint.clone()),
            profile: Profile::resolve(Some(profile), checkpoint)?,
        })
    }

    pub fn cache_layout(&self, layers: usize, heads: Heads) -> CacheLayout {
        CacheLayout { layers, heads, narrow: self.is_quantized() }
    }

    pub fn is_quantized(&self) -> bool {
        self.profile != Profile::None
    }

    /// Loads an embedding, a head or another matrix outside the layers.
    pub fn matrix(&self, dense: &Dense, activation: Option<Activation>) -> Result<B::Matrix, LoadError> {
        self.backend.matrix(Linear { activation, ..self.linear(&[dense], false) })
    }

    /// Loads the small matrices that steer a layer.
    pub fn control(&self, stack: &[Dense]) -> Result<B::Matrix, LoadError> {
        self.backend.matrix(self.linear(&Vec::from_iter(stack), false))
    }

    /// Loads a mixer's stacked input projections and its output projection.
    pub fn attention(&self, qkv: &[Dense], out: &Dense) -> Result<[B::Matrix; 2], LoadError> {
        self.block(self.linear(&qkv.iter().collect::<Vec<_>>(), true), out)
    }

    pub fn mlp(&self, mlp: &checkpoint::Mlp) -> Result<LoadedMlp<B>, LoadError> {
        self.block(self.up_projection(mlp), &mlp.down).map(|[up, down]| LoadedMlp { up, down })
    }

    pub fn experts(&self, mixture: &checkpoint::MixtureOfExperts) -> Result<B::Experts, LoadError> {
        let up = self.alike(mixture.experts.iter().map(|mlp| self.up_projection(mlp)).collect());
        let down = self.alike(mixture.experts.iter().map(|mlp| self.linear(&[&mlp.down], true)).collect());
        self.backend.experts(ExpertLinears { routing: mixture.routing, up, down })
    }

    fn up_projection(&self, mlp: &checkpoint::Mlp) -> Linear {
        let up = self.linear(&mlp.gate.iter().chain([&mlp.up]).collect::<Vec<_>>(), true);
        Linear { activation: Some(mlp.activation), gated: mlp.is_gated(), ..up }
    }

    /// Chooses the layers' codings together, since another tool may have quantized each expert in its own way.
    fn alike(&self, mut linears: Vec<Linear>) -> Vec<Linear> {
        let all = Vec::from_iter(linears.iter().flat_map(|linear| &linear.stack));
        let mut codings = self.profile.codings(&self.checkpoint, &all, true).map(Vec::into_iter);
        for linear in &mut linears {
            linear.codings = codings.as_mut().map(|codings| codings.take(linear.stack.len()).collect());
        }
        linears
    }

    pub fn delta_net(&self, net: &checkpoint::DeltaNet) -> Result<DeltaNetWeights<B::Rows>, LoadError> {
        let (shape, read) = (net.shape, |name| self.checkpoint.tensor(name).map(|tensor| tensor.to_vec()));
        let by_channel = read(&net.convolution)?;
        let by_tap = (0..shape.taps).flat_map(|tap| by_channel.iter().skip(tap).step_by(shape.taps).copied());
        let decay = read(&net.log_decay)?.into_iter().map(|log| -log.exp()).chain(read(&net.decay_bias)?);
        Ok(DeltaNetWeights {
            shape,
            convolution: self.rows(&Vec::from_iter(by_tap), shape.channels()),
            decay: self.rows(&Vec::from_iter(decay), shape.value_heads),
            norm: self.norm(&net.norm)?,
        })
    }

    fn block(&self, first: Linear, second: &Dense) -> Result<[B::Matrix; 2], LoadError> {
        Ok([self.backend.matrix(first)?, self.backend.matrix(self.linear(&[second], true))?])
    }

    pub fn norm(&self, norm: &checkpoint::Norm) -> Result<NormWeights<B::Rows>, LoadError> {
        self.scaled_norm(norm, 1.0)
    }

    /// Loads a norm whose result is multiplied by `factor`.
    pub fn scaled_norm(&self, norm: &checkpoint::Norm, factor: f32) -> Result<NormWeights<B::Rows>, LoadError> {
        let scaled = |values: Vec<f32>| self.rows(&Vec::from_iter(values.iter().map(|it| it * factor)), norm.size);
        let bias = norm.bias().map(|name| self.checkpoint.tensor(&name)).transpose()?.map(|bias| bias.to_vec());
        // A device knows a layer norm by its bias.
        let bias = bias.or((norm.kind == NormKind::LayerWithoutBias).then(|| vec![0.0; norm.size]));
        Ok(NormWeights { weight: scaled(self.norm_weight(norm)?), bias: bias.map(scaled), epsilon: norm.epsilon })
    }

    /// Joins the query norm and the key norm into one, with a row of weights for each query head and then each key
    /// head.
    pub fn head_norm(
        &self,
        [queries, keys]: &[checkpoint::Norm; 2],
        heads: Heads,
    ) -> Result<NormWeights<B::Rows>, LoadError> {
        let weight = [self.norm_weight(queries)?.repeat(heads.queries), self.norm_weight(keys)?.repeat(heads.keys)];
        Ok(NormWeights { weight: self.rows(&weight.concat(), heads.size), bias: None, epsilon: queries.epsilon })
    }

    fn norm_weight(&self, norm: &checkpoint::Norm) -> Result<Vec<f32>, LoadError> {
        let mut weight = self.checkpoint.tensor(&norm.weight())?.to_vec();
        if norm.kind == NormKind::RmsFromOne {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        Ok(weight)
    }

    fn rows(&self, values: &[f32], width: usize) -> B::Rows {
        let mut rows = B::Rows::default();
        self.backend.upload(values, width, &mut rows);
        rows
    }

    fn linear(&self, stack: &[&Dense], in_block: bool) -> Linear {
        Linear {
            checkpoint: self.checkpoint.clone(),
            stack: stack.iter().copied().cloned().collect(),
            codings: self.profile.codings(&self.checkpoint, stack, in_block),
            activation: None,
            gated: false,
        }
    }
}
