//! The part of a decoder's layer that carries information between tokens.

use gauntlet_checkpoint::Projection::{MixerIn, Rates};
use gauntlet_checkpoint::{self as checkpoint, AttentionParams, CachePlace, Heads};

use super::activations::{Activations, keep_rows};
use super::adapters::LayerProducts;
use super::caches::Caches;
use super::loader::Loader;
use super::rope::{RopeId, RopeTables};
use crate::Output::Replace;
use crate::{AttentionMetadata, Backend, Batch, DeltaNetInputs, DeltaNetWeights, KvView, LoadError, NormWeights};

pub enum LoadedMixer<B: Backend> {
    Attention(LoadedAttention<B>),
    DeltaNet(LoadedDeltaNet<B>),
}

pub struct LoadedAttention<B: Backend> {
    heads: Heads,
    qkv: B::Matrix,
    /// If each query head has a gate, this is the order of heads that moves all the gates behind the values.
    gates_last: Option<Vec<u32>>,
    head_norm: Option<NormWeights<B::Rows>>,
    rope: Option<RopeId>,
    params: AttentionParams,
    place: CachePlace,
    out: B::Matrix,
}

pub struct LoadedDeltaNet<B: Backend> {
    projections: B::Matrix,
    rates: B::Matrix,
    weights: DeltaNetWeights<B::Rows>,
    place: CachePlace,
    out: B::Matrix,
}

/// What a mixer needs from the step, besides the activations.
pub struct MixerContext<'a, B: Backend> {
    pub batch: &'a Batch,
    /// If set, the mixer drops every row but the batch's outputs, once it has cached them all. These are their views.
    pub only_outputs: Option<&'a [KvView]>,
    pub ropes: &'a RopeTables<B>,
    pub caches: &'a mut Caches<B>,
}

impl<B: Backend> LoadedMixer<B> {
    /// Loads the weights, and registers the positions that the mixer needs.
    pub fn load(
        loader: &Loader<'_, B>,
        mixer: &checkpoint::Mixer,
        ropes: &mut RopeTables<B>,
        place: CachePlace,
    ) -> Result<Self, LoadError> {
        match mixer {
            checkpoint::Mixer::Attention(attention) => {
                let checkpoint::SelfAttention { heads, params, .. } = *attention;
                let [qkv, out] = loader.attention(&attention.qkv, &attention.out)?;
                Ok(Self::Attention(LoadedAttention {
                    heads,
                    qkv,
                    gates_last: attention.output_gate.then(|| gates_last(heads)),
                    head_norm: attention.head_norms.as_ref().map(|norms| loader.head_norm(norms, heads)).transpose()?,
                    rope: attention.rope.as_ref().map(|rope| ropes.register(rope)),
                    params,
                    place,
                    out,
                }))
            }
            checkpoint::Mixer::DeltaNet(net) => {
                let [projections, out] = loader.attention(&net.projections, &net.out)?;
                let (rates, weights) = (loader.control(&net.rates)?, loader.delta_net(net)?);
                Ok(Self::DeltaNet(LoadedDeltaNet { projections, rates, weights, place, out }))
            }
        }
    }

    /// Reads the residual stream through `norm`, and leaves the result in `buffers.mixed`. Returns the matrix that
    /// projects it back to the stream, or `None` if no rows are left.
    pub fn forward(
        &self,
        products: &LayerProducts<'_, B>,
        norm: &NormWeights<B::Rows>,
        context: MixerContext<'_, B>,
        buffers: &mut Activations<B::Rows>,
    ) -> Option<&B::Matrix> {
        match self {
            Self::Attention(attention) => attention.forward(products, norm, context, buffers),
            Self::DeltaNet(net) => net.forward(products, norm, context, buffers),
        }
    }
}

/// The projection gives a query and its gate in turn, and then the keys and the values.
fn gates_last(Heads { queries, keys, .. }: Heads) -> Vec<u32> {
    let (paired, end) = (2 * queries as u32, 2 * (queries + keys) as u32);
    (0..paired).step_by(2).chain(paired..end).chain((1..paired).step_by(2)).collect()
}

impl<B: Backend> LoadedAttention<B> {
    fn forward(
        &self,
        products @ &LayerProducts { ops, .. }: &LayerProducts<'_, B>,
        norm: &NormWeights<B::Rows>,
        MixerContext { batch, only_outputs, ropes, caches }: MixerContext<'_, B>,
        Activations { hidden, normed, qkv, mixed, .. }: &mut Activations<B::Rows>,
    ) -> Option<&B::Matrix> {
        let (heads, CachePlace { group, layer, windowed_table }) = (self.heads, self.place);
        if let Some(order) = &self.gates_last {
            products.normalized_linear(hidden, norm, (MixerIn, &self.qkv), normed, mixed);
            ops.gather_heads(mixed, order, heads.size, qkv);
        } else {
            products.normalized_linear(hidden, norm, (MixerIn, &self.qkv), normed, qkv);
        }
        if let Some(norm) = &self.head_norm {
            ops.normalize_heads(qkv, norm);
        }
        if let Some(rope) = self.rope {
            ropes.rotate(ops, rope, qkv, heads);
        }
        let (cache, kv) = (&mut caches.kv[group], windowed_table.map_or(&batch.kv, |table| &batch.windowed_kv[table]));
        ops.store(cache, layer, qkv, kv);
        match only_outputs {
            Some([]) => return None,
            Some(_) => keep_rows(ops, &batch.outputs, [hidden, qkv], mixed),
            None => {}
        }
        let views = only_outputs.unwrap_or(&batch.views);
        ops.attend(cache, layer, qkv, AttentionMetadata { attention: self.params, views, tables: &kv.tables }, mixed);
        if let Some(order) = &self.gates_last {
            ops.gate(mixed, qkv, (order.len() - heads.queries) * heads.size..order.len() * heads.size);
        }
        Some(&self.out)
    }
}

impl<B: Backend> LoadedDeltaNet<B> {
    fn forward(
        &self,
        products @ &LayerProducts { ops, .. }: &LayerProducts<'_, B>,
        norm: &NormWeights<B::Rows>,
        MixerContext { batch, only_outputs, caches, .. }: MixerContext<'_, B>,
        Activations { hidden, normed, qkv, control, mixed }: &mut Activations<B::Rows>,
    ) -> Option<&B::Matrix> {
        ops.normalize(hidden, norm, Replace, normed);
        products.linear(normed, (MixerIn, &self.projections), Replace, qkv);
        products.linear(normed, (Rates, &self.rates), Replace, control);
        let inputs = DeltaNetInputs { projected: &*qkv, rates: &*control, runs: &batch.state_runs };
        ops.delta_net(&mut caches.states[self.place.group], self.place.layer, &self.weights, inputs, mixed);
        match only_outputs {
            Some([]) => return None,
            Some(_) => keep_rows(ops, &batch.outputs, [hidden, mixed], qkv),
            None => {}
        }
        Some(&self.out)
    }
}
