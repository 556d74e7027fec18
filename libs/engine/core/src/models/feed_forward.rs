//! The part of a decoder's layer that works on each token alone.

use gauntlet_checkpoint as checkpoint;
use gauntlet_checkpoint::Projection::{Down, Up};

use super::activations::Activations;
use super::adapters::LayerProducts;
use super::loader::{LoadedMlp, Loader};
use crate::Output::{Add, Replace};
use crate::{Backend, LoadError, NormWeights};

pub enum LoadedFeedForward<B: Backend> {
    Mlp(LoadedMlp<B>),
    Experts(LoadedMixture<B>),
}

pub struct LoadedMixture<B: Backend> {
    router: B::Matrix,
    experts: B::Experts,
    shared: Option<LoadedMlp<B>>,
    shared_gate: Option<B::Matrix>,
}

impl<B: Backend> LoadedFeedForward<B> {
    pub fn load(loader: &Loader<'_, B>, feed_forward: &checkpoint::FeedForward) -> Result<Self, LoadError> {
        match feed_forward {
            checkpoint::FeedForward::Mlp(mlp) => loader.mlp(mlp).map(Self::Mlp),
            checkpoint::FeedForward::Experts(mixture) => {
                let (shared, control) = (mixture.shared.as_ref(), |dense| loader.control(std::slice::from_ref(dense)));
                Ok(Self::Experts(LoadedMixture {
                    router: control(&mixture.router)?,
                    experts: loader.experts(mixture)?,
                    shared: shared.map(|shared| loader.mlp(&shared.mlp)).transpose()?,
                    shared_gate: shared.and_then(|shared| shared.gate.as_ref()).map(control).transpose()?,
                }))
            }
        }
    }

    /// Reads the residual stream through `norm`, and adds its result to the stream, through `after` if there is one.
    pub fn forward(
        &self,
        products: &LayerProducts<'_, B>,
        norm: &NormWeights<B::Rows>,
        after: Option<&NormWeights<B::Rows>>,
        buffers: &mut Activations<B::Rows>,
    ) {
        match self {
            Self::Mlp(LoadedMlp { up, down }) => {
                products.normalized_linear(&buffers.hidden, norm, (Up, up), &mut buffers.normed, &mut buffers.mixed);
                buffers.add_residual(products, (Down, down), after);
            }
            Self::Experts(mixture) => {
                assert!(after.is_none(), "no family has a norm after its experts");
                mixture.forward(products, norm, buffers);
            }
        }
    }
}

impl<B: Backend> LoadedMixture<B> {
    fn forward(
        &self,
        products @ LayerProducts { ops, .. }: &LayerProducts<'_, B>,
        norm: &NormWeights<B::Rows>,
        Activations { hidden, normed, control, mixed, .. }: &mut Activations<B::Rows>,
    ) {
        ops.normalize(hidden, norm, Replace, normed);
        ops.linear(normed, &self.router, Replace, control);
        ops.mix_experts(normed, control, &self.experts, hidden);
        let Some(LoadedMlp { up, down }) = &self.shared else { return };
        products.linear(normed, (Up, up), Replace, mixed);
        if let Some(gate) = &self.shared_gate {
            // The down projection is linear, so weighting its input weights its result.
            ops.linear(normed, gate, Replace, control);
            ops.gate(mixed, control, 0..1);
        }
        products.linear(mixed, (Down, down), Add, hidden);
    }
}
