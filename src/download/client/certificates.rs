//! Which servers are trusted: those whose certificate a root has issued, or is itself a root.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::common_name;
use crate::sys::Digest;

#[derive(Clone, Debug)]
pub struct Roots {
    issuers: RootCertStore,
    /// The same certificates, to know one when a server presents it as its own.
    digests: Vec<Digest>,
}

impl Roots {
    pub fn empty() -> Self {
        Self {
            issuers: RootCertStore::empty(),
            digests: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.issuers.is_empty()
    }

    /// Passes over those that do not parse.
    pub fn add<'a>(&mut self, certificates: impl IntoIterator<Item = CertificateDer<'a>>) {
        for certificate in certificates {
            let digest = Digest::of(&certificate);
            if self.issuers.add(certificate).is_ok() {
                self.digests.push(digest);
            }
        }
    }
}

/// rustls's own checks, except that a certificate among the roots needs no issuer, as in curl.
#[derive(Debug)]
pub struct Verifier {
    pub roots: Roots,
    pub provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        let is_root = self.roots.digests.contains(&Digest::of(certificate));

        let algorithms = self.provider.signature_verification_algorithms.all;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots.issuers,
            intermediates,
            now,
            algorithms,
        ) {
            Ok(()) => {}
            Err(error) if !lacks_issuer(&error) => return Err(error),
            Err(_) if is_root => {}
            Err(_) => return Err(CertificateError::UnknownIssuer.into()),
        }

        match verify_server_name(&parsed, name) {
            // `openssl req -x509` writes no alternative names unless it is told to.
            Err(error)
                if is_root && lacks_names(&error) && common_name::matches(certificate, name) => {}
            result => result?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}

/// Whether the fault is that no root vouches for the certificate. webpki checks the dates before it
/// finds any of these, and the tests of expired certificates hold it to that order.
fn lacks_issuer(error: &Error) -> bool {
    match error {
        // A bad signature is what a root with the issuer's name and another key gives.
        Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(
                other.0.downcast_ref(),
                Some(webpki::Error::CaUsedAsEndEntity)
            )
        }
        _ => false,
    }
}

fn lacks_names(error: &Error) -> bool {
    let Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. }) =
        error
    else {
        return false;
    };
    presented.is_empty()
}
