//! `test-relay HOST DELAY_MS PORT:HOST_PORT...` forwards those TCP ports to HOST, and holds all
//! data for DELAY_MS in each direction, as distance would.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let host = arguments.next().context("no host")?;
    let delay = Duration::from_millis(arguments.next().context("no delay")?.parse()?);
    for ports in arguments {
        let (port, host_port) = ports.split_once(':').context("not PORT:HOST_PORT")?;
        let listener = TcpListener::bind(format!("0.0.0.0:{port}"))?;
        let upstream = format!("{host}:{host_port}");
        spawn(move || {
            for client in listener.incoming().flatten() {
                let upstream = upstream.clone();
                spawn(move || relay(client, &upstream, delay));
            }
        });
    }
    loop {
        std::thread::park();
    }
}

fn relay(client: TcpStream, upstream: &str, delay: Duration) -> Result<()> {
    // The round trip of the TCP handshake.
    sleep(delay * 2);
    let server = TcpStream::connect(upstream)?;
    let (to_client, to_server) = (client.try_clone()?, server.try_clone()?);
    spawn(move || forward(client, to_server, delay));
    forward(server, to_client, delay)
}

fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, in_transit) = channel();
    spawn(move || {
        let mut buffer = [0; 16_384];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    for (arrival, data) in in_transit {
        sleep(arrival.saturating_duration_since(Instant::now()));
        to.write_all(&data)?;
    }
    Ok(to.shutdown(Shutdown::Write)?)
}
