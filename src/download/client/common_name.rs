//! The common name in a certificate's subject, which stands in where it has no alternative names.

use rustls::pki_types::{CertificateDer, ServerName};
use webpki::EndEntityCert;

/// The object identifier 2.5.4.3.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];

pub fn matches(certificate: &CertificateDer<'_>, server: &ServerName<'_>) -> bool {
    let Ok(certificate) = EndEntityCert::try_from(certificate) else {
        return false;
    };
    let Some(common_name) = last_in(certificate.subject()) else {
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

/// A subject is a list of sets, each with a pair of an identifier and a value.
fn last_in(mut subject: &[u8]) -> Option<&str> {
    let mut common_name = None;
    while !subject.is_empty() {
        let mut set = take_value(&mut subject)?;
        let mut pair = take_value(&mut set)?;
        if take_value(&mut pair)? == COMMON_NAME {
            common_name = str::from_utf8(take_value(&mut pair)?).ok();
        }
    }
    common_name
}

/// Takes one DER value off the front of `input`, and gives its content.
fn take_value<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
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
                matches(certificate.der(), &name),
                expected,
                "{common_name} and {server}"
            );
        }
    }
}
