//! Refuses a call that was meant for another deployment. Clients are still given a dead replica's address for a few
//! seconds, and by then this replica may be listening on it.

use std::sync::LazyLock;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

use super::{is_grpc, refusal};
use crate::deployment_id::{DEPLOYMENT_HEADER, DEPLOYMENT_VARIABLE, not_here};

static OWN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var(DEPLOYMENT_VARIABLE).ok());

pub async fn apply(request: Request, next: Next) -> Response {
    if request.headers().get(DEPLOYMENT_HEADER).is_none_or(|meant| OWN.as_ref().is_none_or(|own| meant == own)) {
        return next.run(request).await;
    }
    refusal(is_grpc(request.headers()), not_here())
}
