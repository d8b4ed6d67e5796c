//! The HTTP API.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{self, DefaultBodyLimit, Path, State},
    http::{HeaderValue, StatusCode},
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{get, post, put},
};
use bytesize::ByteSize;
use serde::Deserialize;
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use super::{Access, OverrideAction, OverrideRequest, Request, dashboard, queries};
use crate::{
    limits::REQUEST,
    model::{Admission, OverrideError, Status},
    report::{History, prometheus},
    sources::{Push, PushError},
};

type Daemon = mpsc::Sender<Request>;

pub async fn serve(
    listener: TcpListener,
    access: Access,
    history: Arc<History>,
    daemon: Daemon,
) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/api/v1/pools", get(pools))
        .route("/api/v1/pools/{name}/admission", get(admission))
        .route("/api/v1/metrics/{name}", put(push).post(push))
        .route("/api/v1/pools/{name}/{action}", post(control))
        .route("/api/v1/pools/{action}", post(control))
        .route("/metrics", get(metrics))
        .merge(queries::routes(history))
        .layer(DefaultBodyLimit::max(REQUEST as usize))
        .layer(map_response(name_the_limit))
        .layer(from_fn_with_state(Arc::new(access), guard))
        .route("/healthz", get(health))
        .merge(dashboard::routes())
        .layer(map_response(confine))
        .with_state(daemon);
    axum::serve(listener, routes).await
}

/// Lets a browser run our own files alone, and show or read an answer only on our own origin.
async fn confine(mut response: Response) -> Response {
    const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
        connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
        require-trusted-types-for 'script'";
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn name_the_limit(response: Response) -> Response {
    match response.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            (status, format!("the body is over the limit of {}\n", ByteSize(REQUEST)))
                .into_response()
        }
        _ => response,
    }
}

async fn guard(
    State(access): State<Arc<Access>>,
    request: extract::Request,
    next: Next,
) -> Response {
    if access.allows(request.method(), request.headers()) {
        return next.run(request).await;
    }
    let remedy = "this needs the header `Authorization: Bearer TOKEN`, \
                  with http.token or the file `token` in the state folder\n";
    (StatusCode::UNAUTHORIZED, [("www-authenticate", "Bearer")], remedy).into_response()
}

async fn ask<T>(
    daemon: &Daemon,
    request: impl FnOnce(oneshot::Sender<T>) -> Request,
) -> Result<T, StatusCode> {
    let (reply, answer) = oneshot::channel();
    daemon.send(request(reply)).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    answer.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn pools(State(daemon): State<Daemon>) -> Result<Json<Status>, StatusCode> {
    ask(&daemon, |reply| Request::Status { reply }).await.map(Json)
}

async fn admission(
    State(daemon): State<Daemon>,
    Path(pool): Path<String>,
) -> Result<Response, StatusCode> {
    let admission = ask(&daemon, |reply| Request::Admission { pool, reply }).await?;
    Ok(match admission.ok_or(StatusCode::NOT_FOUND)? {
        Admission::Open => "a message that is sent now can be finished in time\n".into_response(),
        Admission::RetryAfter(wait) => {
            let headers = [("retry-after", wait.ceil().min(3600.0).to_string())];
            let text = "a message that is sent now would miss the SLA\n";
            (StatusCode::TOO_MANY_REQUESTS, headers, text).into_response()
        }
    })
}

async fn metrics(State(daemon): State<Daemon>) -> Result<impl IntoResponse, StatusCode> {
    let text = prometheus::text(&ask(&daemon, |reply| Request::Status { reply }).await?);
    Ok(([("content-type", "text/plain; version=0.0.4; charset=utf-8")], text))
}

#[derive(Deserialize)]
struct Command {
    /// `None` for all pools.
    name: Option<String>,
    action: OverrideAction,
}

async fn control(
    State(daemon): State<Daemon>,
    Path(Command { name, action }): Path<Command>,
    body: String,
) -> Result<Response, StatusCode> {
    let terms = serde_json::from_str(if body.trim().is_empty() { "{}" } else { &body })
        .map_err(|error| format!("the body is wrong: {error}"));
    let outcome = match terms.and_then(|terms: OverrideRequest| terms.check(action)) {
        Ok(hold) => {
            ask(&daemon, |reply| Request::SetOverride { pool: name.clone(), value: hold, reply })
                .await?
        }
        Err(remedy) => Err(OverrideError::Invalid(remedy)),
    };
    Ok(match outcome {
        Ok(receipts) if name.is_some() => Json(receipts.pools.first()).into_response(),
        Ok(receipts) => Json(receipts).into_response(),
        Err(denial @ OverrideError::NoPool(_)) => {
            (StatusCode::NOT_FOUND, format!("{denial}\n")).into_response()
        }
        Err(denial) => (StatusCode::BAD_REQUEST, format!("{denial}\n")).into_response(),
    })
}

async fn push(
    State(daemon): State<Daemon>,
    Path(name): Path<String>,
    body: String,
) -> Result<Response, StatusCode> {
    let outcome = match Push::parse(name, &body) {
        Ok(push) => ask(&daemon, |reply| Request::Push { push, reply }).await?,
        Err(refusal) => Err(refusal),
    };
    let Err(refusal) = outcome else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let status = match refusal {
        PushError::Unknown(_) => StatusCode::NOT_FOUND,
        PushError::Malformed(_) => StatusCode::BAD_REQUEST,
    };
    Ok((status, format!("{refusal}\n")).into_response())
}

/// Whether the loop answers. A lost broker is no reason to restart queuepace.
async fn health(State(daemon): State<Daemon>) -> Result<&'static str, StatusCode> {
    ask(&daemon, |reply| Request::Status { reply }).await.map(|_| "ok\n")
}
