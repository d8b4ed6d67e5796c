//! Accepts HTTP connections, and limits their number and their age.
//!
//! Each connection takes a file descriptor, which the calls to the broker and the engine need too.

use std::{pin::pin, time::Duration};

use axum::Router;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::yield_now,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const MAX_CONNECTIONS: u64 = 256;
/// Under a low limit of open files, connections get one in this many.
const FILES_PER_CONNECTION: u64 = 4;
/// How long a connection may take to send the head of its first or its next request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// At this age a connection takes no further request, and has `CLOSE_TIMEOUT` to finish the current
/// one. That ends a client that sends its body, or reads the response, too slowly.
const MAX_AGE: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(15);
/// The pause after a failure to accept, and while every connection is handling a request.
const RETRY_DELAY: Duration = Duration::from_millis(50);

struct OpenConnection {
    /// `None` while a request is being handled.
    idle_since: watch::Receiver<Option<Instant>>,
    task: AbortOnDropHandle<()>,
}

/// Serves `routes` until it is dropped.
pub(super) async fn accept(listener: &TcpListener, routes: &Router) {
    let limit = connection_limit();
    let mut open = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY_DELAY).await;
            continue;
        };
        make_room(&mut open, limit).await;
        let (idle_sender, idle_since) = watch::channel(Some(Instant::now()));
        let task = tokio::spawn(serve_connection(stream, routes.clone(), idle_sender));
        open.push(OpenConnection { idle_since, task: AbortOnDropHandle::new(task) });
        // This lets the new connection read its request, and a closed one free its descriptor.
        yield_now().await;
    }
}

fn connection_limit() -> usize {
    let open_files = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    (open_files / FILES_PER_CONNECTION).clamp(1, MAX_CONNECTIONS) as usize
}

/// At the limit, closes the connection that has been idle the longest. Rejecting the new one would
/// let idle connections lock out the health check.
async fn make_room(open: &mut Vec<OpenConnection>, limit: usize) {
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < limit {
            return;
        }
        let idle = open.iter().enumerate().filter_map(|(index, connection)| {
            connection.idle_since.borrow().map(|since| (since, index))
        });
        match idle.min() {
            Some((_, index)) => drop(open.swap_remove(index)),
            None => sleep(RETRY_DELAY).await,
        }
    }
}

/// An error concerns only this client, so it is not reported.
async fn serve_connection(
    stream: TcpStream,
    routes: Router,
    idle_since: watch::Sender<Option<Instant>>,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |request| {
        idle_since.send_replace(None);
        let response = routes.call(request);
        let idle_since = idle_since.clone();
        async move {
            let response = response.await;
            idle_since.send_replace(Some(Instant::now()));
            response
        }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(MAX_AGE, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        drop(timeout(CLOSE_TIMEOUT, connection).await);
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::post;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Sends `text` and no more, and returns after how many seconds the server closes.
    async fn seconds_until_closed(text: &str) -> u64 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        client.write_all(text.as_bytes()).await.unwrap();
        let (stream, _) = listener.accept().await.unwrap();
        if !text.is_empty() {
            stream.readable().await.unwrap();
        }
        let routes = Router::new().route("/", post(async |body: String| body));

        let began_at = Instant::now();
        serve_connection(stream, routes, watch::Sender::new(None)).await;
        let seconds = began_at.elapsed().as_secs();
        client.read_to_end(&mut Vec::new()).await.unwrap();
        seconds
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_at_any_point_is_disconnected() {
        assert_eq!(seconds_until_closed("").await, 10);
        assert_eq!(seconds_until_closed("POST / HTTP/1.1\r\nContent-").await, 10);
        let head = "POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n";
        assert_eq!(seconds_until_closed(&format!("{head}ab")).await, 10);
        assert_eq!(seconds_until_closed(&format!("{head}a")).await, 45);
    }
}
