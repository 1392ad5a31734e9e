//! Looks names up. reqwest's own resolver panics when no thread can start.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::net::UnixDatagram;
use std::thread;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::oneshot;

use crate::sys::Error;

type LookupResult = Result<Vec<SocketAddr>, Box<dyn std::error::Error + Send + Sync>>;

/// Fails with our own `Error` when the machine is to blame.
pub struct DnsResolver;

impl Resolve for DnsResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses = look_up(name.as_str()).await?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

async fn look_up(name: &str) -> LookupResult {
    // This name is trusted as loopback, so no DNS server may say otherwise.
    if name == "localhost" {
        return Ok(vec![
            (Ipv6Addr::LOCALHOST, 0).into(),
            (Ipv4Addr::LOCALHOST, 0).into(),
        ]);
    }

    let (sender, answer) = oneshot::channel();
    let host = name.to_owned();
    let started = thread::Builder::new().spawn(move || drop(sender.send(ask_system(&host))));
    if let Err(cause) = started {
        return Err(Error::of_process(&format!("start a thread to look up {name}"), &cause).into());
    }
    answer.await?
}

fn ask_system(name: &str) -> LookupResult {
    let failure = match (name, 0).to_socket_addrs() {
        Ok(addresses) => return Ok(addresses.collect()),
        Err(failure) => failure,
    };

    let of_machine = |cause: &io::Error| Error::of_machine(&format!("look up {name}"), cause);
    if let Some(error) = of_machine(&failure) {
        return Err(error.into());
    }
    // The C library may blame the name when it could not make a socket.
    if let Err(cause) = UnixDatagram::unbound()
        && let Some(error) = of_machine(&cause)
    {
        return Err(error.into());
    }
    Err(failure.into())
}
