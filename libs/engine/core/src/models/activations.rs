//! The buffers that a model's layers work in. They are reused from step to step.

use gauntlet_checkpoint::Projection;

use super::adapters::LayerProducts;
use crate::Output::{Add, Replace};
use crate::{Backend, NormWeights};

#[derive(Default)]
pub struct Activations<Rows> {
    /// The residual stream.
    pub hidden: Rows,
    /// The output of a norm, or scratch space around one.
    pub normed: Rows,
    pub qkv: Rows,
    /// The outputs of a small matrix that steers a layer, such as a router.
    pub control: Rows,
    /// The result of a mixer or a feed-forward part, before it is projected back to the residual stream.
    pub mixed: Rows,
}

impl<Rows> Activations<Rows> {
    /// Adds `mixed` × `projection` to the residual stream, through `norm` if there is one. It uses `mixed` up.
    pub fn add_residual<B: Backend<Rows = Rows>>(
        &mut self,
        products: &LayerProducts<'_, B>,
        projection: (Projection, &B::Matrix),
        norm: Option<&NormWeights<Rows>>,
    ) {
        match norm {
            None => products.consuming_linear(&mut self.mixed, projection, Add, &mut self.hidden),
            Some(norm) => {
                products.consuming_linear(&mut self.mixed, projection, Replace, &mut self.normed);
                products.ops.normalize(&self.normed, norm, Add, &mut self.hidden);
            }
        }
    }
}

/// Keeps only `rows` of each buffer. The last layer calls this, because no output depends on its other rows.
pub fn keep_rows<B: Backend>(backend: &B, rows: &[u32], buffers: [&mut B::Rows; 2], spare: &mut B::Rows) {
    for buffer in buffers {
        backend.gather(buffer, rows, spare);
        std::mem::swap(buffer, spare);
    }
}
