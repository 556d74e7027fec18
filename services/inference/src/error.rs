use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] gauntlet_requests::Invalid),
    #[error(transparent)]
    Prompt(#[from] gauntlet_text::Error),
    #[error(transparent)]
    Engine(#[from] gauntlet_engine::Error),
    #[error("this replica's classifier has {0} labels, which do not reduce to a single reward: use Decide")]
    NoReward(usize),
    #[error("this replica has no chat model, but a decision model: use Decide or /v1/systemone")]
    OnlyDecides,
    #[error("the request's task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(gauntlet_requests::Invalid(message.into()))
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        use gauntlet_engine::Error as Engine;
        let message = error.to_string();
        match error {
            Error::Invalid(_) | Error::Prompt(_) | Error::Engine(Engine::Invalid(_)) => Self::invalid_argument(message),
            Error::Engine(Engine::NoModel(_)) | Error::NoReward(_) | Error::OnlyDecides => {
                Self::failed_precondition(message)
            }
            Error::Engine(Engine::QueueFull(_)) => Self::resource_exhausted(message),
            Error::Engine(Engine::OutOfMemory) => {
                gauntlet_spine::out_of_memory::mark(Self::resource_exhausted(message))
            }
            Error::Engine(Engine::Stopped) => Self::unavailable(message),
            Error::Engine(Engine::NotFinite | Engine::Decoding(_)) | Error::Task(_) => Self::internal(message),
        }
    }
}
