//! The HTTP API.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{self, Path, State},
    http::StatusCode,
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, put},
};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
};

use super::{Access, Request, Status};
use crate::{
    model::Admission,
    sources::{Push, Refusal},
};

type Daemon = mpsc::Sender<Request>;

pub async fn serve(listener: TcpListener, access: Access, daemon: Daemon) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/api/v1/pools", get(pools))
        .route("/api/v1/pools/{name}/admission", get(admission))
        .route("/api/v1/metrics/{name}", put(push).post(push))
        .layer(from_fn_with_state(Arc::new(access), guard))
        .route("/healthz", get(health))
        .with_state(daemon);
    axum::serve(listener, routes).await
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
    ask(&daemon, Request::Status).await.map(Json)
}

async fn admission(
    State(daemon): State<Daemon>,
    Path(pool): Path<String>,
) -> Result<Response, StatusCode> {
    let admission = ask(&daemon, |reply| Request::Admission(pool, reply)).await?;
    Ok(match admission.ok_or(StatusCode::NOT_FOUND)? {
        Admission::Open => "a message that is sent now can be finished in time\n".into_response(),
        Admission::RetryAfter(wait) => {
            let headers = [("retry-after", wait.ceil().min(3600.0).to_string())];
            let text = "a message that is sent now would miss the SLA\n";
            (StatusCode::TOO_MANY_REQUESTS, headers, text).into_response()
        }
    })
}

async fn push(
    State(daemon): State<Daemon>,
    Path(name): Path<String>,
    body: String,
) -> Result<Response, StatusCode> {
    let outcome = match Push::parse(name, &body) {
        Ok(push) => ask(&daemon, |reply| Request::Push(push, reply)).await?,
        Err(refusal) => Err(refusal),
    };
    let Err(refusal) = outcome else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let status = match refusal {
        Refusal::Unknown(_) => StatusCode::NOT_FOUND,
        Refusal::Malformed(_) => StatusCode::BAD_REQUEST,
    };
    Ok((status, format!("{refusal}\n")).into_response())
}

/// Whether the loop answers. A lost broker is no reason to restart queuepace.
async fn health(State(daemon): State<Daemon>) -> Result<&'static str, StatusCode> {
    ask(&daemon, Request::Status).await.map(|_| "ok\n")
}
