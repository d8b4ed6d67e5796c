//! A proxy for the Docker engine or for a port of the broker, which injects faults.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::docker::engine_socket;
use super::{Rig, block_on, eventually};

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Connections are closed, and a socket's file is not there.
    Gone,
    /// All data is held, and delivered when the fault ends.
    Hang,
    /// All data is lost, and a connection that has lost some stays open and dead for good.
    Silence,
    /// Each request takes this much longer.
    Slow(Duration),
    /// Each request is answered with 200 and this body.
    Answer(String),
    /// In answers, the first text becomes the second, which must be as long.
    Rewrite(String, String),
}

/// The proxy stops when it is dropped.
pub struct Proxy {
    /// `unix://PATH`, or `HOST:PORT`.
    pub address: String,
    socket: Option<PathBuf>,
    state: Arc<State>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    /// The fault, and the text that a connection's first line must have for it to apply.
    fault: watch::Sender<Option<(String, Fault)>>,
    requests: Mutex<Vec<String>>,
}

impl Proxy {
    /// A proxy for the Docker engine. Its address is a value for `DOCKER_HOST`.
    pub fn of_engine(rig: &Rig) -> Self {
        let socket = rig.folder().join("docker.sock");
        let listener = block_on(async { UnixListener::bind(&socket) }).unwrap();
        let address = format!("unix://{}", socket.display());
        Self::start(address, Some(socket), async move |state: Arc<State>| {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections
                    .spawn(state.clone().relay(client, UnixStream::connect(engine_socket())));
            }
        })
    }

    pub fn of(server: impl Into<SocketAddr>) -> Self {
        let (server, listener) =
            (server.into(), block_on(TcpListener::bind("127.0.0.1:0")).unwrap());
        let address = listener.local_addr().unwrap().to_string();
        Self::start(address, None, async move |state: Arc<State>| {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(state.clone().relay(client, TcpStream::connect(server)));
            }
        })
    }

    fn start<F: Future<Output = ()> + Send + 'static>(
        address: String,
        socket: Option<PathBuf>,
        serve: impl FnOnce(Arc<State>) -> F,
    ) -> Self {
        let state = Arc::<State>::default();
        let serving = serve(state.clone());
        Self {
            address,
            socket,
            state,
            task: block_on(async { Some(tokio::spawn(serving)) }).unwrap(),
        }
    }

    pub fn fail(&self, fault: Fault) {
        if let (Some(socket), Fault::Gone) = (&self.socket, &fault) {
            std::fs::rename(socket, socket.with_extension("gone")).unwrap();
        }
        self.fail_at("", fault);
    }

    /// Injects a fault only into the connections whose first line has this text, such as `/start`.
    pub fn fail_at(&self, text: &str, fault: Fault) {
        self.state.fault.send_replace(Some((text.into(), fault)));
    }

    pub fn clear_fault(&self) {
        self.state.fault.send_replace(None);
        if let Some(socket) = &self.socket {
            std::fs::rename(socket.with_extension("gone"), socket).ok();
        }
    }

    /// How many connections so far have had this text in their first line.
    pub fn count(&self, text: &str) -> usize {
        self.state.requests.lock().unwrap().iter().filter(|line| line.contains(text)).count()
    }

    /// Sets a fault for the connections with this text, does `cause`, and waits for one of them.
    #[track_caller]
    pub fn catch(&self, text: &str, fault: Fault, cause: impl FnOnce()) {
        self.fail_at(text, fault);
        let before = self.count(text);
        cause();
        eventually(&format!("a request has {text}"), || self.count(text) > before);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl State {
    async fn relay<S: AsyncRead + AsyncWrite + Unpin>(
        self: Arc<Self>,
        mut client: S,
        connect: impl Future<Output = io::Result<S>>,
    ) -> io::Result<()> {
        let mut first = Vec::with_capacity(4096);
        client.read_buf(&mut first).await?;
        let line = String::from_utf8_lossy(&first).lines().next().unwrap_or_default().to_owned();
        self.requests.lock().unwrap().push(line.clone());
        let (from_client, mut to_client) = io::split(client);
        let (from_server, mut to_server) = io::split(connect.await?);
        let requests = first.as_slice().chain(from_client);
        let last = tokio::select! {
            biased;
            fault = self.until(&line, |fault| matches!(fault, Some(Fault::Gone | Fault::Silence))) => fault,
            end = self.forward(&line, true, requests, &mut to_server) => end?,
            end = self.forward(&line, false, from_server, &mut to_client) => end?,
        };
        match last {
            Some(Fault::Silence) => std::future::pending().await,
            Some(Fault::Answer(body)) => {
                let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json";
                to_client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await
            }
            _ => Ok(()),
        }
    }

    /// Returns at the end of the data, or with a fault that answers in the server's place.
    async fn forward(
        &self,
        line: &str,
        requests: bool,
        mut from: impl AsyncRead + Unpin,
        to: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<Option<Fault>> {
        loop {
            let mut data = Vec::with_capacity(1 << 16);
            from.read_buf(&mut data).await?;
            match self.until(line, |fault| fault != Some(&Fault::Hang)).await {
                _ if data.is_empty() => return Ok(None),
                Some(Fault::Slow(delay)) if requests => tokio::time::sleep(delay).await,
                answer @ Some(Fault::Answer(_)) if requests => return Ok(answer),
                Some(Fault::Rewrite(old, new)) if !requests => {
                    data = String::from_utf8_lossy(&data).replace(&old, &new).into();
                }
                _ => {}
            }
            to.write_all(&data).await?;
        }
    }

    /// Waits until the fault of the connection with this first line passes `test`.
    async fn until(&self, line: &str, test: impl Fn(Option<&Fault>) -> bool) -> Option<Fault> {
        let own = |rule: &Option<(String, Fault)>| {
            rule.clone().filter(|(text, _)| line.contains(text)).map(|(_, fault)| fault)
        };
        let mut rules = self.fault.subscribe();
        own(&rules.wait_for(|rule| test(own(rule).as_ref())).await.unwrap())
    }
}
