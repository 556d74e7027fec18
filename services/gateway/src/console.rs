//! The console's files. A release build holds them, and a debug build reads them from the source at each request.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderMap};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use gauntlet_spine::HttpError;
use tonic::Status;

/// Trusted Types with no policy make the browser refuse every way of turning a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

#[derive(rust_embed::Embed)]
#[folder = "console/static"]
struct Files;

pub fn router() -> Router {
    // Every page is the same file, whose script reads the address.
    let page = get(async |headers: HeaderMap| file("index.html", &headers));
    Router::new()
        .route("/", get(async || Redirect::temporary("/console")))
        .route("/console", page.clone())
        .route("/console/", page.clone())
        .route("/console/{*page}", page)
        .route("/static/{*name}", get(async |Path(name): Path<String>, headers: HeaderMap| file(&name, &headers)))
}

fn file(name: &str, asked: &HeaderMap) -> Result<Response, HttpError> {
    let file = Files::get(name).ok_or_else(|| Status::not_found(format!("the console has no file {name:.100}")))?;
    let tag = format!("\"{}\"", hex::encode(file.metadata.sha256_hash()));
    let headers = [
        (header::CONTENT_TYPE, file.metadata.mimetype()),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &tag),
    ];
    Ok(match asked.get(header::IF_NONE_MATCH) {
        Some(held) if *held == tag => (StatusCode::NOT_MODIFIED, headers).into_response(),
        _ => (headers, file.data).into_response(),
    })
}
