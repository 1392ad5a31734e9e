//! Decides which servers are trusted: those whose certificate was issued by a trusted root, or is
//! itself such a root.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::EndEntityCert;

use crate::sys::Digest;

/// The certificates that a client trusts.
#[derive(Clone, Debug)]
pub struct Roots {
    issuers: RootCertStore,
    /// The digests of the same certificates, to recognise one that a server presents as its own.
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

    /// Trusts these certificates too. Those that do not parse are skipped.
    pub fn add<'a>(&mut self, certificates: impl IntoIterator<Item = CertificateDer<'a>>) {
        for certificate in certificates {
            let digest = Digest::of(&certificate);
            if self.issuers.add(certificate).is_ok() {
                self.digests.push(digest);
            }
        }
    }
}

/// Verifies a server's certificate with rustls's own checks, except that a certificate that is
/// itself among the roots needs no issuer, as in curl.
#[derive(Debug)]
pub struct Verifier {
    pub roots: Roots,
    pub provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    /// Accepts a certificate that is within its dates, is issued by a root or is a root itself, and
    /// is made out to the server `name`.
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

        // `openssl req -x509` writes no alternative names unless it is told to, so a certificate
        // that is itself a root may name the server by its common name.
        let is_named_by_common_name = |error: &Error| {
            is_root && lacks_alternative_names(error) && common_name_matches(certificate, name)
        };
        match verify_server_name(&parsed, name) {
            Err(error) if is_named_by_common_name(&error) => {}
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

/// Returns true if `error` says that no root vouches for the certificate.
///
/// webpki checks the dates before it reports any of these errors, so forgiving them accepts no
/// expired certificate. The tests of expired certificates hold webpki to that order.
fn lacks_issuer(error: &Error) -> bool {
    match error {
        // A root that has the issuer's name but another key gives a bad signature.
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

/// Returns true if the check of the server's name failed because the certificate has no subject
/// alternative names at all.
fn lacks_alternative_names(error: &Error) -> bool {
    let Error::InvalidCertificate(CertificateError::NotValidForNameContext { presented, .. }) =
        error
    else {
        return false;
    };
    presented.is_empty()
}

/// The object identifier of a common name, 2.5.4.3, in DER.
const COMMON_NAME_OID: &[u8] = &[0x55, 4, 3];

/// Returns true if the common name in the certificate's subject names `server`. A wildcard stands
/// for one label, and needs at least two labels after it, as in `*.corp.test`.
fn common_name_matches(certificate: &CertificateDer<'_>, server: &ServerName<'_>) -> bool {
    let Ok(certificate) = EndEntityCert::try_from(certificate) else {
        return false;
    };
    let Some(common_name) = last_common_name(certificate.subject()) else {
        return false;
    };

    if let ServerName::DnsName(name) = server
        && let Some(domain) = common_name.strip_prefix("*.")
    {
        let parent = name.as_ref().split_once('.').map(|(_, parent)| parent);
        return domain.contains('.')
            && parent.is_some_and(|parent| parent.eq_ignore_ascii_case(domain));
    }
    common_name.eq_ignore_ascii_case(&server.to_str())
}

/// Returns the last common name in a DER-encoded subject, or `None` if it has none or is malformed.
/// A subject is a list of sets, each of which holds a pair of an identifier and a value.
fn last_common_name(mut subject: &[u8]) -> Option<&str> {
    let mut common_name = None;
    while !subject.is_empty() {
        let mut set = take_der_value(&mut subject)?;
        let mut pair = take_der_value(&mut set)?;
        if take_der_value(&mut pair)? == COMMON_NAME_OID {
            common_name = str::from_utf8(take_der_value(&mut pair)?).ok();
        }
    }
    common_name
}

/// Takes one DER value off the front of `input`, and returns its content without tag and length.
fn take_der_value<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = match *input {
        [_tag, length @ 0..=0x7f, rest @ ..] | [_tag, 0x81, length, rest @ ..] => {
            (u16::from(*length), rest)
        }
        [_tag, 0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
        _ => return None,
    };
    let (content, rest) = rest.split_at_checked(length.into())?;
    *input = rest;
    Some(content)
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    #[test]
    fn a_common_name_covers_its_host_and_a_wildcard_one_label() {
        for (common_name, server, expected) in [
            ("Mirror.test", "mirror.test", true),
            ("mirror.test", "a.mirror.test", false),
            ("10.1.2.3", "10.1.2.3", true),
            ("*.corp.test", "a.corp.test", true),
            ("*.corp.test", "a.b.corp.test", false),
            ("*.corp.test", "corp.test", false),
            ("*.test", "corp.test", false),
            ("*.1.2.3", "10.1.2.3", false),
        ] {
            let mut params = CertificateParams::default();
            params.distinguished_name = DistinguishedName::new();
            params
                .distinguished_name
                .push(DnType::OrganizationName, "long ".repeat(60));
            params
                .distinguished_name
                .push(DnType::CommonName, common_name);
            params
                .distinguished_name
                .push(DnType::OrganizationalUnitName, server);
            let certificate = params.self_signed(&KeyPair::generate().unwrap()).unwrap();

            let name = ServerName::try_from(server).unwrap();
            assert_eq!(
                common_name_matches(certificate.der(), &name),
                expected,
                "{common_name} and {server}"
            );
        }
    }
}
