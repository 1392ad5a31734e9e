//! A real HTTP or HTTPS server on loopback, whose every byte a test controls.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    pub head: String,
    pub body: String,
    /// The number of requests that the server had before this one.
    pub number: usize,
    pub time: Instant,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }
}

pub fn head(out: &mut dyn Write, status: u16, headers: &str, length: usize) {
    let _ = write!(
        out,
        "HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\nConnection: close\r\n\r\n"
    );
}

pub fn reply(out: &mut dyn Write, status: u16, headers: &str, body: &[u8]) {
    head(out, status, headers, body.len());
    let _ = out.write_all(body);
}

pub fn redirect(out: &mut dyn Write, to: &str) {
    reply(out, 302, &format!("Location: {to}\r\n"), b"");
}

pub fn serve_file(dir: &Path, request: &Request, out: &mut dyn Write) {
    match std::fs::read(dir.join(&request.target.split('?').next().unwrap()[1..])) {
        Ok(bytes) => reply(out, 200, "", &bytes),
        Err(_) => reply(out, 404, "", b""),
    }
}

/// Keeps the connection open and silent.
pub fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

pub struct Server {
    pub url: String,
    pub port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(handler: impl Fn(&Request, &mut dyn Write) + Send + Sync + 'static) -> Self {
        Self::on("127.0.0.1", None, handler)
    }

    pub fn files(dir: &Path) -> Self {
        let dir = dir.to_owned();
        Self::new(move |request, out| serve_file(&dir, request, out))
    }

    pub fn on(
        host: &str,
        tls: Option<&Authority>,
        handler: impl Fn(&Request, &mut dyn Write) + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(format!("{host}:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Self {
            url: format!(
                "http{}://{host}:{port}",
                if tls.is_some() { "s" } else { "" }
            ),
            port,
            requests: Arc::default(),
        };
        let (handler, requests, tls) = (
            Arc::new(handler),
            server.requests.clone(),
            tls.map(|tls| tls.config.clone()),
        );
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (handler, requests, tls) = (handler.clone(), requests.clone(), tls.clone());
                std::thread::spawn(move || match tls {
                    Some(config) => answer(
                        StreamOwned::new(ServerConnection::new(config).unwrap(), stream),
                        &requests,
                        &*handler,
                    ),
                    None => answer(stream, &requests, &*handler),
                });
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn answer(
    stream: impl Read + Write,
    requests: &Mutex<Vec<Request>>,
    handler: &dyn Fn(&Request, &mut dyn Write),
) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while reader.read_line(&mut head).ok()? > 2 {}
    let mut request = Request {
        target: head.split(' ').nth(1)?.into(),
        head,
        body: String::new(),
        number: 0,
        time: Instant::now(),
    };
    let length = request
        .header("content-length")
        .map_or(0, |length| length.parse().unwrap());
    (&mut reader)
        .take(length)
        .read_to_string(&mut request.body)
        .ok()?;
    {
        let mut requests = requests.lock().unwrap();
        request.number = requests.len();
        requests.push(request.clone());
    }
    handler(&request, reader.get_mut());
    reader.get_mut().flush().ok()
}

/// A private CA, and a certificate from it for loopback and `mirror.test`.
pub struct Authority {
    pub pem: String,
    config: Arc<ServerConfig>,
}

impl Authority {
    pub fn valid_from(year: i32) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, "test CA");
        let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let mut params =
            CertificateParams::new(["127.0.0.1".into(), "mirror.test".into()]).unwrap();
        params.not_before = rcgen::date_time_ymd(year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let chain = vec![params.signed_by(&key, &ca).unwrap().der().clone()];
        let config = ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        Self {
            pem: ca.pem(),
            config: Arc::new(
                config
                    .with_single_cert(chain, key.serialize_der().try_into().unwrap())
                    .unwrap(),
            ),
        }
    }

    pub fn new() -> Self {
        Self::valid_from(2000)
    }
}
