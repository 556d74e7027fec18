use gauntlet_proto::v1::SubmissionStatus;
use gauntlet_requests::Invalid;
use gauntlet_workflow::{NotFound, StageError};
use sea_orm::DbErr;
use tonic::{Code, Status};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    NotFound(#[from] NotFound),
    #[error("{id} is {status}, so it cannot be {wish}")]
    WrongStatus { id: String, status: SubmissionStatus, wish: &'static str },
    #[error(
        "developer: {developer} has reached the quota of {quota} pending or live submissions: deactivate one first"
    )]
    OverQuota { developer: String, quota: u32 },
    #[error("the queue is full, with {0} pending submissions: try again later")]
    QueueFull(u32),
    /// The call does not suit the state of a stable name.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooMany(String),
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("intake's database failed: {0}")]
    Database(#[from] DbErr),
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NotFound(_) => Code::NotFound,
            Error::WrongStatus { .. } | Error::Conflict(_) => Code::FailedPrecondition,
            Error::OverQuota { .. } | Error::QueueFull(_) | Error::TooMany(_) => Code::ResourceExhausted,
            Error::Denied(_) => Code::PermissionDenied,
            Error::Unavailable(_) | Error::Database(_) => Code::Unavailable,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Error> for StageError {
    fn from(error: Error) -> Self {
        Self::platform(error)
    }
}
