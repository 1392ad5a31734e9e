//! Tests of trusting a mirror's own certificate, rather than a CA that issued it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::*;

/// With `CA:TRUE`, as `openssl req -x509` makes it, and without.
const KINDS: [IsCa; 2] = [IsCa::Ca(BasicConstraints::Unconstrained), IsCa::NoCa];

/// A certificate and a key, in PEM.
struct Identity {
    certificate: String,
    key: String,
}

fn params(kind: IsCa, common_name: &str, alternative_name: Option<&str>) -> CertificateParams {
    let mut params =
        CertificateParams::new(Vec::from_iter(alternative_name.map(String::from))).unwrap();
    params.is_ca = kind;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params
}

fn self_signed(params: &CertificateParams) -> Identity {
    let key = KeyPair::generate().unwrap();
    Identity {
        certificate: params.self_signed(&key).unwrap().pem(),
        key: key.serialize_pem(),
    }
}

/// Serves the archive, even with a key that is not the certificate's, and gives the command that
/// installs it.
fn serve(identity: &Identity) -> String {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let certified = CertifiedKey::new(
        vec![certificate],
        provider.key_provider.load_private_key(key).unwrap(),
    );
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap();
    let config = Arc::new(
        config
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified))),
    );

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut stream =
                StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            let mut request = BufReader::new(&mut stream).lines().map_while(Result::ok);
            if request.any(|line| line.is_empty()) {
                reply(&mut stream, 200, "", &archive(OLD));
                let _ = stream.flush();
            }
        }
    });
    format!("{} --dry-run --retry-for 0", pinned(&url))
}

fn install_trusting(identity: &Identity, trusted: &str) -> Ran {
    let node = Node::new();
    node.run(&format!(
        "{} --ca-file {}",
        serve(identity),
        node.input("ca.pem", trusted)
    ))
}

fn install_trusting_itself(params: &CertificateParams) -> Ran {
    let identity = self_signed(params);
    install_trusting(&identity, &identity.certificate)
}

#[test]
fn it_is_trusted_from_the_flag_or_the_system() {
    for kind in KINDS {
        let node = Node::new();
        let identity = self_signed(&params(kind, "mirror", Some("127.0.0.1")));

        install_trusting(&identity, &identity.certificate).ok();
        Ran::of(
            node.command(&serve(&identity))
                .env("SSL_CERT_FILE", node.input("ca.pem", &identity.certificate)),
        )
        .ok();
    }
}

#[test]
fn it_is_trusted_without_the_ca_that_issued_it() {
    let [ca, leaf] = KINDS;
    let ca =
        CertifiedIssuer::self_signed(params(ca, "CA", None), KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = params(leaf, "mirror", Some("127.0.0.1"))
        .signed_by(&key, &ca)
        .unwrap()
        .pem();
    let identity = Identity {
        certificate,
        key: key.serialize_pem(),
    };

    install_trusting(&identity, &identity.certificate).ok();
}

#[test]
fn its_name_is_checked_and_the_common_name_counts_only_alone() {
    for kind in KINDS {
        install_trusting_itself(&params(kind, "127.0.0.1", None)).ok();

        for (common_name, alternative_name) in
            [("other.test", None), ("127.0.0.1", Some("other.test"))]
        {
            let params = params(kind, common_name, alternative_name);
            install_trusting_itself(&params)
                .fails("download")
                .says("not valid for name");
        }
    }
}

#[test]
fn its_dates_are_checked() {
    for kind in KINDS {
        for (from, until, reason) in [(2000, 2001, "has expired"), (2200, 2201, "not yet valid")] {
            let mut params = params(kind, "mirror", Some("127.0.0.1"));
            params.not_before = date_time_ymd(from, 1, 1);
            params.not_after = date_time_ymd(until, 1, 1);

            install_trusting_itself(&params)
                .fails("download")
                .says(reason);
        }
    }
}

#[test]
fn another_certificate_or_another_key_is_refused() {
    for kind in KINDS {
        let params = params(kind, "mirror", Some("127.0.0.1"));
        let (trusted, other) = (self_signed(&params), self_signed(&params));
        let without_its_key = Identity {
            certificate: trusted.certificate.clone(),
            key: other.key.clone(),
        };

        Node::new().refuses(&serve(&other), "download", "--ca-file");
        install_trusting(&other, &trusted.certificate)
            .fails("download")
            .says("--ca-file");
        install_trusting(&without_its_key, &trusted.certificate)
            .fails("download")
            .says("BadSignature");
    }
}

#[test]
#[ignore = "needs openssl"]
fn what_openssl_makes_is_trusted() {
    for names in [
        "-subj /O=Corp/CN=127.0.0.1",
        "-subj /CN=mirror -addext subjectAltName=IP:127.0.0.1",
    ] {
        let node = Node::new();
        let key = node.outside("key.pem");
        let certificate = sh(&format!(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} {names}"
        ));
        let identity = Identity {
            certificate,
            key: read(key),
        };

        install_trusting(&identity, &identity.certificate).ok();
    }
}
