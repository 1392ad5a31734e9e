//! Builds HTTP clients, alike for mirrors and for the Kubernetes API, and holds what their users
//! share: the async runtime, the waits between retries, and the wording of network errors.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::oneshot;

use super::certificates::{Roots, Verifier};
use super::proxy;
use crate::sys::{Context, Error, ErrorKind, Result, file, text};

/// Builds a client that trusts only `roots`, follows no redirect and keeps no idle connection. It
/// gives up on a connection that is silent for `stall_timeout`. There is no total time-out, so a
/// slow transfer finishes.
///
/// With `use_proxy` the client takes its proxy from the environment. Call `proxy::proxy_for` before
/// each request then, because the client goes direct in silence if that proxy is unusable.
pub fn build_client(
    roots: Roots,
    stall_timeout: Duration,
    use_proxy: bool,
) -> Result<reqwest::Client> {
    let failed = |reason: String| {
        Error::new(
            ErrorKind::Download,
            format!("cannot set up an HTTP client: {reason}"),
        )
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Arc::new(Verifier {
        roots,
        provider: provider.clone(),
    });
    let tls = ClientConfig::builder_with_provider(provider);
    let tls = tls
        .with_safe_default_protocol_versions()
        .map_err(|error| failed(error.to_string()))?;
    let tls = tls
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();

    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .dns_resolver(DnsResolver)
        .user_agent(concat!("cni-installer/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .pool_max_idle_per_host(0)
        .connect_timeout(stall_timeout / 2)
        .read_timeout(stall_timeout);
    let from_environment = reqwest::Proxy::custom(|url| proxy::proxy_for(url).unwrap_or_default());
    let builder = if use_proxy {
        builder.proxy(from_environment)
    } else {
        builder.no_proxy()
    };
    builder
        .build()
        .map_err(|error| failed(describe_http_error(error)))
}

/// Reads the certificates of a PEM file as trusted roots. Fails if the file holds none.
pub fn read_roots(path: &Path) -> Result<Roots> {
    let bytes = file::read_input(path)
        .doing("read", path)
        .map_err(|error| {
            error.blame_input(ErrorKind::Settings, "check the path, and who may read it")
        })?;
    let pem = text::decode(&bytes).unwrap_or_default();
    let mut roots = Roots::empty();
    roots.add(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    if roots.is_empty() {
        return Err(Error::new(ErrorKind::Settings, format!("{} holds no PEM certificate", path.display()))
            .remedy("give a file with BEGIN CERTIFICATE blocks; `openssl x509 -inform der` converts a binary one"));
    }
    Ok(roots)
}

/// Loads the system's CA certificates, and skips files that are missing or damaged. Fails if
/// trouble of the machine kept a file from being read, because the mirror would otherwise be blamed
/// for an unknown issuer.
pub fn system_certificates() -> Result<Vec<CertificateDer<'static>>> {
    let loaded = rustls_native_certs::load_native_certs();
    for error in &loaded.errors {
        if let Some(error) = resource_error("read the system's CA certificates", error) {
            return Err(error);
        }
    }
    Ok(loaded.certs)
}

/// Looks among the causes of `error` for trouble of this machine, such as a lack of file
/// descriptors or memory. Returns the error to report for `operation` if there is such a cause.
pub fn resource_error(operation: &str, error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    for cause in causes(error) {
        if let Some(from_resolver) = cause.downcast_ref::<Error>() {
            return Some(from_resolver.clone());
        }
        if let Some(io_error) = cause.downcast_ref::<io::Error>()
            && let Some(error) = Error::from_resource_failure(operation, io_error)
        {
            return Some(error);
        }
    }
    None
}

/// Says why a request failed: that it timed out, or else its two innermost causes. The URL is left
/// out, because its query string may be a signature.
pub fn describe_http_error(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return if error.is_connect() {
            "the connection timed out"
        } else {
            "timed out: the server went silent"
        }
        .into();
    }
    let error = error.without_url();
    let mut causes: Vec<String> = causes(&error).map(ToString::to_string).collect();
    causes.dedup();
    causes[causes.len().saturating_sub(2)..].join(": ")
}

/// Iterates over an error and the errors that led to it, outermost first.
pub fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| {
        match error.downcast_ref::<io::Error>() {
            // `source` skips the error that an I/O error wraps.
            Some(io_error) => io_error.get_ref().map(|inner| inner as _),
            None => error.source(),
        }
    })
}

/// Builds a tokio runtime that does its network work on the calling thread.
pub fn async_runtime() -> Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.map_err(|cause| Error::from_system_call("start the network runtime", &cause))
}

/// Returns an endless series of waits between retries, which double from `first` up to `max`. Each
/// is stretched at random by up to its own length, so that many nodes do not retry in step.
pub fn backoff(first: Duration, max: Duration) -> backon::ExponentialBackoff {
    use backon::BackoffBuilder;

    backon::ExponentialBuilder::new()
        .with_jitter()
        .with_min_delay(first)
        .with_max_delay(max)
        .without_max_times()
        .build()
}

type LookupResult = std::result::Result<Vec<SocketAddr>, Box<dyn std::error::Error + Send + Sync>>;

/// Looks up host names, and fails with our own `Error` when the machine is to blame. It replaces
/// reqwest's resolver, which panics when no thread can be started.
struct DnsResolver;

impl Resolve for DnsResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let addresses = look_up(name.as_str()).await?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// Returns the addresses of the host `name`. The system is asked on a new thread, since it blocks.
async fn look_up(name: &str) -> LookupResult {
    // `localhost` is trusted as loopback, so no DNS server may give it another address.
    if name == "localhost" {
        return Ok(vec![
            (Ipv6Addr::LOCALHOST, 0).into(),
            (Ipv4Addr::LOCALHOST, 0).into(),
        ]);
    }

    let (sender, answer) = oneshot::channel();
    let host = name.to_owned();
    let started = thread::Builder::new().spawn(move || drop(sender.send(look_up_blocking(&host))));
    if let Err(cause) = started {
        return Err(
            Error::from_system_call(&format!("start a thread to look up {name}"), &cause).into(),
        );
    }
    answer.await?
}

/// Asks the C library for the addresses of the host `name`. If that fails because the machine lacks
/// a resource, the error says so rather than blame the name.
fn look_up_blocking(name: &str) -> LookupResult {
    let failure = match (name, 0).to_socket_addrs() {
        Ok(addresses) => return Ok(addresses.collect()),
        Err(failure) => failure,
    };

    let as_resource_error =
        |cause: &io::Error| Error::from_resource_failure(&format!("look up {name}"), cause);
    if let Some(error) = as_resource_error(&failure) {
        return Err(error.into());
    }
    // The C library may blame the name when it could not make a socket, so try to make one.
    if let Err(cause) = UnixDatagram::unbound()
        && let Some(error) = as_resource_error(&cause)
    {
        return Err(error.into());
    }
    Err(failure.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_no_two_nodes_wait_alike() {
        let waits = || {
            backoff(Duration::from_secs(1), Duration::from_secs(4))
                .take(5)
                .collect::<Vec<_>>()
        };
        let (one, other) = (waits(), waits());
        assert_ne!(one, other);
        for (wait, least) in one.iter().zip([1, 2, 4, 4, 4]) {
            assert!(
                (Duration::from_secs(least)..=Duration::from_secs(2 * least)).contains(wait),
                "{one:?}"
            );
        }
    }
}
