//! Why a request, a device or the loading of a model can fail.

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request can never be served here.
    #[error("{0}")]
    Invalid(String),
    #[error("this replica has no {0} model")]
    NoModel(&'static str),
    #[error("the replica already holds its limit of {0} requests; try again later")]
    QueueFull(usize),
    #[error("the model computed NaN or infinity")]
    NotFinite,
    #[error("the device ran out of memory; try again later")]
    OutOfMemory,
    #[error("{0}")]
    Decoding(String),
    #[error("the engine has stopped")]
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The current step failed, but the device can run later ones.
    #[error("the device ran out of memory")]
    OutOfMemory,
    #[error("the device failed: {0}")]
    Lost(String),
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Weights(#[from] gauntlet_checkpoint::quantization::Error),
    #[error(transparent)]
    Checkpoint(#[from] gauntlet_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] Fault),
    #[error("cannot allocate the KV cache: {0}")]
    Cache(std::io::Error),
    #[error("it is a reward model or classifier, not a chat model")]
    NotAChatModel,
    #[error("it is a chat model, not a reward model or classifier")]
    NotAClassifier,
    #[error("it is not a decision model")]
    NotADecisionModel,
}
