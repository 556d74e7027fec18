use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::deployment_id::{NOT_HERE_HEADER, is_not_here};

/// A status for an HTTP caller, in OpenAI's error shape.
pub struct HttpError(pub Status);

impl HttpError {
    fn code(&self) -> StatusCode {
        match self.0.code() {
            Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable | Code::Aborted => StatusCode::SERVICE_UNAVAILABLE,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn body(&self) -> Value {
        let kind = if self.code().is_client_error() { "invalid_request_error" } else { "server_error" };
        // An error about one field starts with that field's name, as in "model: ...".
        let is_field = |start: &&str| self.code().is_client_error() && !start.contains(' ');
        let param = self.0.message().split_once(": ").map(|(start, _)| start).filter(is_field);
        let code = match self.code() {
            StatusCode::NOT_FOUND if param == Some("model") => Some("model_not_found"),
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            _ => None,
        };
        json!({"error": {"message": self.0.message(), "type": kind, "param": param, "code": code}})
    }
}

impl From<Status> for HttpError {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let marker = is_not_here(self.0.metadata().as_ref()).then_some([(NOT_HERE_HEADER, "1")]);
        (self.code(), marker, Json(self.body())).into_response()
    }
}
