//! A stand-in for the `flannel` plugin, for tests, because no package has the real one. It reads
//! the same config keys and the same subnet file, and has another plugin, its delegate, set up the
//! pod. It saves the delegate's config at ADD, to use it again at DEL.
//!
//! It uses only the standard library, so that plain `rustc` makes a static program of it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

/// A JSON object whose values are left as text.
type Object = BTreeMap<String, String>;

fn main() -> ExitCode {
    let mut input = String::new();
    let outcome = match env::var("CNI_COMMAND").as_deref() {
        Ok("VERSION") => {
            let versions = r#"["0.1.0","0.2.0","0.3.0","0.3.1","0.4.0","1.0.0"]"#;
            println!(r#"{{"cniVersion":"1.0.0","supportedVersions":{versions}}}"#);
            Ok(true)
        }
        // The real plugin checks nothing either.
        Ok("CHECK") => Ok(true),
        Ok(command) if std::io::stdin().read_to_string(&mut input).is_ok() => {
            run_delegate(command, &input)
        }
        _ => Ok(true),
    };
    if let Err(message) = &outcome {
        println!(r#"{{"code":999,"msg":{message:?}}}"#);
    }
    if outcome == Ok(true) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Runs the delegate plugin for an ADD or DEL `command`, and returns whether it succeeded. ADD
/// first saves the delegate's config, and a successful DEL removes it. If no config is saved for
/// the container, there is nothing to do and the result is true.
fn run_delegate(command: &str, input: &str) -> Result<bool, String> {
    let config = parse_object(input)?;
    let data_dir = string_field(&config, "dataDir", "/var/lib/cni/flannel")?;
    let saved_config = Path::new(&data_dir).join(env::var("CNI_CONTAINERID").unwrap_or_default());
    if command == "ADD" {
        let delegate = delegate_config(&config)?;
        fs::create_dir_all(&data_dir)
            .and_then(|()| fs::write(&saved_config, delegate))
            .map_err(|error| error.to_string())?;
    }

    let Ok(delegate) = fs::read_to_string(&saved_config) else {
        return Ok(true);
    };
    let plugin = string_field(&parse_object(&delegate)?, "type", "bridge")?;
    let dirs = env::var("CNI_PATH").unwrap_or_default();
    let path = env::split_paths(&dirs)
        .map(|dir| dir.join(&plugin))
        .find(|path| path.exists());
    let path = path.ok_or(format!("failed to find plugin {plugin}"))?;

    let mut child = Command::new(path)
        .stdin(Stdio::piped())
        .spawn()
        .map_err(|error| error.to_string())?;
    let sent = child
        .stdin
        .take()
        .map_or(Ok(()), |mut stdin| stdin.write_all(delegate.as_bytes()));
    let succeeded = child.wait().is_ok_and(|status| status.success()) && sent.is_ok();
    if succeeded && command == "DEL" {
        fs::remove_file(saved_config).map_err(|error| error.to_string())?;
    }
    Ok(succeeded)
}

/// Builds the JSON config of the delegate plugin from flannel's own `config` and its subnet file.
fn delegate_config(config: &Object) -> Result<String, String> {
    let path = string_field(config, "subnetFile", "/run/flannel/subnet.env")?;
    let failed = |reason: String| format!("failed to load flannel 'subnet.env' file: {reason}");
    let file =
        fs::read_to_string(&path).map_err(|error| failed(format!("open {path}: {error}")))?;
    let values: BTreeMap<&str, &str> = file
        .lines()
        .filter_map(|line| line.split_once('='))
        .collect();
    let ranges = |keys: [&str; 2], key: &str| -> Result<Vec<String>, String> {
        let ranges = keys.iter().filter_map(|name| values.get(name));
        ranges
            .map(|range| {
                Ok(format!(
                    r#"{{"{key}":"{}"}}"#,
                    network_of(range).ok_or(failed(range.to_string()))?
                ))
            })
            .collect()
    };
    let mtu: u32 = values
        .get("FLANNEL_MTU")
        .and_then(|mtu| mtu.parse().ok())
        .ok_or(failed("FLANNEL_MTU".into()))?;

    let mut ipam = parse_object(config.get("ipam").map_or("{}", String::as_str))?;
    let mut routes = ranges(["FLANNEL_NETWORK", "FLANNEL_IPV6_NETWORK"], "dst")?;
    routes.extend(
        ipam.get("routes")
            .map(|own| own.trim_matches(['[', ']']).trim().into()),
    );
    routes.retain(|route| !route.is_empty());
    let subnets = ranges(["FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"], "subnet")?;
    ipam.entry("type".into())
        .or_insert(r#""host-local""#.into());
    ipam.insert("routes".into(), format!("[{}]", routes.join(",")));
    ipam.insert("ranges".into(), format!("[[{}]]", subnets.join("],[")));

    let mut delegate = parse_object(config.get("delegate").map_or("{}", String::as_str))?;
    let masquerades = values.get("FLANNEL_IPMASQ") != Some(&"true");
    let defaults = [
        ("type", r#""bridge""#.into()),
        ("isGateway", "true".into()),
        ("ipMasq", masquerades.to_string()),
        ("mtu", mtu.to_string()),
    ];
    for (key, value) in defaults {
        delegate.entry(key.into()).or_insert(value);
    }
    delegate.extend(
        config
            .clone()
            .into_iter()
            .filter(|(key, _)| key == "name" || key == "cniVersion"),
    );
    delegate.insert("ipam".into(), render_object(&ipam));
    Ok(render_object(&delegate))
}

/// Returns the network of an address with a prefix length: `10.244.1.1/24` gives `10.244.1.0/24`.
fn network_of(range: &str) -> Option<String> {
    let (address, length) = range.split_once('/')?;
    let length: u32 = length.parse().ok()?;
    if let Ok(address) = address.parse::<Ipv4Addr>() {
        let mask = u32::MAX.checked_shl(32u32.checked_sub(length)?)?;
        return Some(format!(
            "{}/{length}",
            Ipv4Addr::from(address.to_bits() & mask)
        ));
    }
    let mask = u128::MAX.checked_shl(128u32.checked_sub(length)?)?;
    Some(format!(
        "{}/{length}",
        Ipv6Addr::from(address.parse::<Ipv6Addr>().ok()?.to_bits() & mask)
    ))
}

/// Returns the string at `key` without its quotes, or `default` if the key is missing or null.
fn string_field(object: &Object, key: &str, default: &str) -> Result<String, String> {
    let Some(value) = object.get(key).filter(|value| *value != "null") else {
        return Ok(default.into());
    };
    let inner = value
        .strip_prefix('"')
        .and_then(|value| value.strip_suffix('"'));
    inner
        .map(String::from)
        .ok_or(format!("failed to load netconf: {key} is not a string"))
}

/// Writes an object as JSON text.
fn render_object(object: &Object) -> String {
    let fields: Vec<String> = object
        .iter()
        .map(|(key, value)| format!("{key:?}:{value}"))
        .collect();
    format!("{{{}}}", fields.join(","))
}

/// Splits the text of a valid JSON object into its keys and their unparsed values. `null` gives an
/// empty object.
fn parse_object(json: &str) -> Result<Object, String> {
    let json = if json == "null" { "{}" } else { json.trim() };
    let inner = json
        .strip_prefix('{')
        .and_then(|json| json.strip_suffix('}'));
    let inner = inner.ok_or("failed to load netconf: expected an object")?;

    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    let ends_field = |character: char| {
        match character {
            '"' if !is_escaped => in_string = !in_string,
            '{' | '[' if !in_string => depth += 1,
            '}' | ']' if !in_string => depth -= 1,
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        character == ',' && depth == 0 && !in_string
    };
    let field = |field: &str| {
        let (key, value) = field.trim().strip_prefix('"')?.split_once('"')?;
        Some((key.into(), value.trim().strip_prefix(':')?.trim().into()))
    };
    Ok(inner.split(ends_field).filter_map(field).collect())
}
