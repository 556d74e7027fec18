//! A norm's weights, as they lie on a device.

/// A layer norm if it has a bias, and an RMS norm otherwise.
pub struct NormWeights<Rows> {
    pub weight: Rows,
    pub bias: Option<Rows>,
    pub epsilon: f32,
}
