//! The HTTP API.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{self, DefaultBodyLimit, Path, Query, State},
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
    time::timeout,
};

use super::{
    access::Access,
    connections, dashboard,
    overrides::{OverrideAction, OverrideRequest},
    pool_path::PoolQuery,
    queries,
    request::Request,
};
use crate::{
    limits::REQUEST,
    model::{Admission, OverrideError, Status},
    report::{History, prometheus},
    sources::{Push, PushError},
    supervisor::Supervisor,
};

const MAX_RETRY_AFTER_SECONDS: f64 = 3600.0;
/// An event loop that has not responded by then is stuck. Health probes usually wait longer.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

type DaemonSender = mpsc::Sender<Request>;

/// Serves the API and the dashboard until it is dropped.
pub async fn serve(
    listener: TcpListener,
    access: Access,
    history: Arc<History>,
    daemon: DaemonSender,
) {
    let routes = Router::new()
        .route("/api/v1/pools", get(pools))
        .route("/api/v1/pools/{name}/admission", get(admission))
        .route("/api/v1/metrics/{name}", put(push).post(push))
        .route("/api/v1/pools/{name}/{action}", post(set_override))
        .route("/api/v1/pools/{action}", post(set_override))
        .route("/metrics", get(metrics))
        .merge(queries::routes(history))
        .layer(DefaultBodyLimit::max(REQUEST as usize))
        .layer(map_response(explain_body_limit))
        .layer(from_fn_with_state(Arc::new(access), authorize))
        // The routes below this line need no authorization.
        .route("/healthz", get(health))
        .merge(dashboard::routes())
        .layer(map_response(add_security_headers))
        .with_state(daemon);
    Supervisor::new("the HTTP server").run(|| connections::accept(&listener, &routes)).await;
}

/// Tells browsers to run only the dashboard's own files, and to let no other origin embed or read
/// a response.
async fn add_security_headers(mut response: Response) -> Response {
    const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; \
        style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
        form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";
    for (name, value) in [
        ("content-security-policy", CONTENT_SECURITY_POLICY),
        ("cross-origin-resource-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
        ("referrer-policy", "no-referrer"),
        ("cache-control", "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn explain_body_limit(response: Response) -> Response {
    match response.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            (status, format!("the body is over the limit of {}\n", ByteSize(REQUEST)))
                .into_response()
        }
        _ => response,
    }
}

async fn authorize(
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

/// Sends a request to the daemon's loop, and waits for the reply.
async fn ask_daemon<T>(
    daemon: &DaemonSender,
    request: impl FnOnce(oneshot::Sender<T>) -> Request,
) -> Result<T, StatusCode> {
    let (reply, response) = oneshot::channel();
    daemon.send(request(reply)).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    response.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
}

async fn pools(State(daemon): State<DaemonSender>) -> Result<Json<Status>, StatusCode> {
    ask_daemon(&daemon, |reply| Request::Status { reply }).await.map(Json)
}

async fn admission(
    State(daemon): State<DaemonSender>,
    Path(in_path): Path<String>,
    Query(query): Query<PoolQuery>,
) -> Result<Response, StatusCode> {
    let pool = query.pool.unwrap_or(in_path);
    let admission = ask_daemon(&daemon, |reply| Request::Admission { pool, reply }).await?;
    Ok(match admission.ok_or(StatusCode::NOT_FOUND)? {
        Admission::Open => "a message that is sent now can be finished in time\n".into_response(),
        Admission::RetryAfter(wait) => {
            let headers = [("retry-after", wait.ceil().min(MAX_RETRY_AFTER_SECONDS).to_string())];
            let text = "a message that is sent now would miss the SLA\n";
            (StatusCode::TOO_MANY_REQUESTS, headers, text).into_response()
        }
    })
}

async fn metrics(State(daemon): State<DaemonSender>) -> Result<impl IntoResponse, StatusCode> {
    let text = prometheus::text(&ask_daemon(&daemon, |reply| Request::Status { reply }).await?);
    Ok(([("content-type", "text/plain; version=0.0.4; charset=utf-8")], text))
}

#[derive(Deserialize)]
struct OverridePath {
    /// `None` for all pools.
    name: Option<String>,
    action: OverrideAction,
}

async fn set_override(
    State(daemon): State<DaemonSender>,
    Path(OverridePath { name, action }): Path<OverridePath>,
    Query(query): Query<PoolQuery>,
    body: String,
) -> Result<Response, StatusCode> {
    let name = query.pool.or(name);
    let body = if body.trim().is_empty() { "{}" } else { &body };
    let request = serde_json::from_str::<OverrideRequest>(body)
        .map_err(|error| format!("the body is wrong: {error}"));
    let outcome = match request.and_then(|request| request.check(action)) {
        Ok(value) => {
            ask_daemon(&daemon, |reply| Request::SetOverride { pool: name.clone(), value, reply })
                .await?
        }
        Err(remedy) => Err(OverrideError::Invalid(remedy)),
    };
    Ok(match outcome {
        Ok(receipts) if name.is_some() => Json(receipts.pools.first()).into_response(),
        Ok(receipts) => Json(receipts).into_response(),
        Err(error @ OverrideError::NoPool(_)) => {
            (StatusCode::NOT_FOUND, format!("{error}\n")).into_response()
        }
        Err(error) => (StatusCode::BAD_REQUEST, format!("{error}\n")).into_response(),
    })
}

async fn push(
    State(daemon): State<DaemonSender>,
    Path(name): Path<String>,
    body: String,
) -> Result<Response, StatusCode> {
    let outcome = match Push::parse(name, &body) {
        Ok(push) => ask_daemon(&daemon, |reply| Request::Push { push, reply }).await?,
        Err(error) => Err(error),
    };
    let Err(error) = outcome else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let status = match error {
        PushError::Unknown(_) => StatusCode::NOT_FOUND,
        PushError::Malformed(_) => StatusCode::BAD_REQUEST,
    };
    Ok((status, format!("{error}\n")).into_response())
}

/// Fails if a restart of queuepace may help, which it does not for a lost broker or engine. The
/// response needs no token, so it names no pool.
async fn health(State(daemon): State<DaemonSender>) -> (StatusCode, &'static str) {
    match timeout(HEALTH_TIMEOUT, ask_daemon(&daemon, |reply| Request::Health { reply })).await {
        Ok(Ok(true)) => (StatusCode::OK, "ok\n"),
        _ => (
            StatusCode::SERVICE_UNAVAILABLE,
            "a task that scales the pools is stuck: see `queuepace status`, and restart queuepace\n",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_health_check_fails_if_the_daemon_says_so_or_does_not_respond() {
        for (answer, expected) in [(Some(true), 200), (Some(false), 503), (None, 503)] {
            let (daemon, mut requests) = mpsc::channel(1);
            let respond = async {
                if let Some(is_healthy) = answer
                    && let Some(Request::Health { reply }) = requests.recv().await
                {
                    reply.send(is_healthy).unwrap();
                }
            };
            let ((status, _), ()) = tokio::join!(health(State(daemon)), respond);
            assert_eq!(status, expected, "{answer:?}");
        }
    }
}
