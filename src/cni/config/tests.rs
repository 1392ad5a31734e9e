use proptest::prelude::*;

use super::*;

const STOCK: &str = include_str!("../../../data/flannel.conflist");

fn refusal(text: &str) -> String {
    NetworkConfig::from_input(text.as_bytes()).unwrap_err()
}

fn with_plugin(plugin: &str) -> String {
    format!(r#"{{"name":"n","cniVersion":"1.0.0","plugins":[{plugin}]}}"#)
}

fn needed(text: &str) -> Vec<String> {
    NetworkConfig::from_input(text.as_bytes())
        .unwrap()
        .0
        .required_plugins()
        .into_iter()
        .map(|need| need.name)
        .collect()
}

#[test]
fn needs_include_what_the_config_does_not_name() {
    assert_eq!(
        needed(STOCK),
        ["flannel", "bridge", "host-local", "portmap", "loopback"]
    );
    let custom =
        with_plugin(r#"{"Type":"flannel","delegate":{"type":"ipvlan"},"IPAM":{"type":"static"}}"#);
    assert_eq!(needed(&custom), ["flannel", "ipvlan", "static", "loopback"]);
    let multus = with_plugin(
        r#"{"type":"multus","delegates":[{"plugins":[{"type":"ptp","ipam":{"type":"dhcp"}}]}]}"#,
    );
    assert_eq!(needed(&multus), ["multus", "ptp", "dhcp", "loopback"]);
}

#[test]
fn versions_cover_old_and_new_runtimes() {
    let versions = |header: &str| {
        let text = format!(r#"{{"name":"n",{header}"plugins":[{{"type":"a"}}]}}"#);
        NetworkConfig::load(text.as_bytes(), true)
            .unwrap()
            .cni_versions()
    };
    assert_eq!(versions(""), ["0.1.0"]);
    assert_eq!(
        versions(r#""cniVersion":"0.4.0","cniVersions":["1.0.0","1.1.0","2.0.0"],"#),
        ["0.4.0", "1.1.0"]
    );
}

#[test]
fn mistakes_are_named() {
    let deep = with_plugin(&format!(
        r#"{{"type":"a","x":{}{}}}"#,
        "[".repeat(62),
        "]".repeat(62)
    ));
    for (text, cause) in [
        (
            "{\n  // why\n}",
            "line 2, column 3: JSON allows no comments",
        ),
        ("{\"name\": \"n\",\n}", "trailing comma"),
        ("{\"plugins\": [1, ]}", "JSON allows no trailing comma"),
        ("{\"name\": \"a,]", "ends early"),
        (&format!("[\"\\\"{}\" oops]", "[".repeat(200)), "expected"),
        ("# net\nname: cbr0\n", "YAML"),
        ("{'name': 1}", "double quotes"),
        ("```json\n{}\n```", "Markdown"),
        ("{\u{a0}}", "no-break space"),
        ("{\"name\": ", "ends early"),
        (" \n", "empty"),
        (r#"{"Name":"n","plugins":[{"type":"a"}]}"#, "\"name\""),
        (
            r#"{"name":"-n","plugins":[{"type":"a"}]}"#,
            "starts with a letter",
        ),
        (
            r#"{"name":"n","cniVersion":1.0,"plugins":[{"type":"a"}]}"#,
            "string",
        ),
        (&with_plugin(""), "at least one"),
        (&with_plugin(r#"{"type":"../sh"}"#), "no slash"),
        (
            &with_plugin(r#"{"type":"a","capabilities":{"x":"true"}}"#),
            "capabilities",
        ),
        (
            &with_plugin(r#"{"type":"a","ipam":"host-local"}"#),
            "object",
        ),
        (
            &with_plugin(r#"{"type":"flannel","delegate":{"ipam":{}}}"#),
            "belongs outside",
        ),
        (&deep, "64 levels"),
        (&"[".repeat(100_000), "64 levels"),
    ] {
        assert!(refusal(text).contains(cause), "{cause}: {}", refusal(text));
    }
    assert!(NetworkConfig::from_input(deep.replacen("[]", "1", 1).as_bytes()).is_ok());
}

#[test]
fn a_single_plugin_is_wrapped_and_keeps_its_numbers() {
    let (_, text) =
        NetworkConfig::from_input(br#"{"name":"n","type":"a","id":18446744073709551616}"#).unwrap();
    let list = NetworkConfig::load(text.as_bytes(), true).unwrap();
    assert_eq!(
        list.plugins[0].to_string(),
        r#"{"type":"a","id":18446744073709551616}"#
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_encoding_publishes_the_same_text(note: String, encoding in 0..3, bom: bool, crlf: bool) {
        let clean = format!("{:#}\n", json!({"name": "n", "plugins": [{"type": "a", "note": note}]}));
        let text = format!("{}{clean}", if bom { "\u{feff}" } else { "" });
        let text = if crlf { text.replace('\n', "\r\n") } else { text };
        let bytes: Vec<u8> = match encoding {
            0 => text.into_bytes(),
            1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        prop_assert_eq!(NetworkConfig::from_input(&bytes).unwrap().1, clean);
    }

    #[test]
    fn whatever_is_accepted_loads_in_a_runtime(edits in prop::collection::vec((0..STOCK.len(), any::<u8>()), 1..3)) {
        let mut bytes = STOCK.as_bytes().to_vec();
        for (index, byte) in edits {
            bytes[index] = byte;
        }
        match NetworkConfig::from_input(&bytes) {
            Ok((config, text)) => prop_assert_eq!(NetworkConfig::load(text.as_bytes(), true), Ok(config)),
            Err(reason) => prop_assert!(!reason.is_empty()),
        }
    }
}
