//! The arguments of [`Backend::delta_net`](crate::Backend::delta_net).
//!
//! Queries, keys and values first go through a causal convolution along the sequence, and a SiLU. Each query and key
//! head is then scaled to length 1, and a query divided by √(its size). Each value head has a state S, a matrix of key
//! size × value size, which every token updates and reads:
//!
//! ```text
//! decay    = exp(decay factor × softplus(a + decay bias))
//! strength = sigmoid(b)
//! S        = decay × S
//! S        = S + key ⊗ strength × (value − keyᵀS)
//! output   = rms_norm(queryᵀS) × silu(gate)
//! ```
//!
//! What a sequence keeps between steps is S, and the inputs of its last few tokens to the convolution.

use gauntlet_checkpoint::DeltaNetShape;

use crate::{NormWeights, StateRun};

/// This is added to the squared length of each query and key.
pub const KEY_NORM_EPSILON: f32 = 1e-6;
/// A stronger decay would forget no more in f32, and could make numbers subnormal, which are slow.
pub const LEAST_LOG_DECAY: f32 = -30.0;

pub struct DeltaNetWeights<Rows> {
    pub shape: DeltaNetShape,
    /// One row for each tap, the oldest token's first, with one weight for each channel.
    pub convolution: Rows,
    /// Two rows with one number for each value head: the decay's factor, which is negative, and its bias.
    pub decay: Rows,
    /// All value heads share its weights.
    pub norm: NormWeights<Rows>,
}

pub struct DeltaNetInputs<'a, Rows> {
    /// Each row has all the queries, then the keys, the values and the gates.
    pub projected: &'a Rows,
    /// Each row has b for each value head, and then a.
    pub rates: &'a Rows,
    pub runs: &'a [StateRun],
}
