//! Checks the settings themselves: the value of each, and the auth file and CA file that they name.

use std::path::Path;

use super::report::CheckReport;
use crate::cni::{self, DEFAULT_SUBNET_FILE, MADE_UP_IPV4, MADE_UP_IPV6};
use crate::download;
use crate::install::SettingRow;
use crate::settings::{
    self, Layers, Provenance, SETTINGS, SettingGroup, SettingShape, Settings, StatedSetting,
    WatchSettings,
};
use crate::sys::Result;

/// Lists every setting with its value and where that came from, defaults included.
pub fn effective_settings(layers: &Layers) -> Vec<SettingRow> {
    let mut all = Vec::new();
    for setting in SETTINGS {
        let (value, origin) = match layers.stated.get(setting.name) {
            Some(StatedSetting {
                values,
                origin,
                lower_layer: Some(lower),
                ..
            }) => (
                [&lower.values[..], values].concat().join(", "),
                format!("{}, and {origin}", lower.origin),
            ),
            Some(StatedSetting { values, origin, .. }) => (values.join(", "), origin.clone()),
            None if setting.shape == SettingShape::Switch => (
                setting.default().unwrap_or("false").into(),
                "default".into(),
            ),
            None => (setting.default().unwrap_or("none").into(), "default".into()),
        };
        all.push(SettingRow {
            name: setting.name.into(),
            value,
            origin,
        });
    }
    all
}

/// Adds each mistake in the settings to `report`, and returns the settings without the bad values,
/// so that the other checks can go on. They are for an empty node in the folder `root`.
pub fn usable_settings(layers: &Layers, root: &Path, report: &mut CheckReport) -> Result<Settings> {
    let mut usable = layers.clone();
    let bad_values = usable
        .stated
        .values_mut()
        .filter_map(|stated| stated.fault.take());
    for mistake in usable.faults.drain(..).chain(bad_values) {
        report.add_mistake(mistake);
    }
    report.ok_or_add_mistake(WatchSettings::check(&usable));
    if report
        .ok_or_add_mistake(settings::check_skip(
            &usable.declared,
            &Provenance::default(),
        ))
        .is_none()
    {
        usable.declared.skip = None;
    }
    if report
        .ok_or_add_mistake(settings::check_declared_remove(
            &usable.declared,
            &Provenance::default(),
        ))
        .is_none()
    {
        usable.declared.remove = None;
    }

    usable.declared.root = Some(root.join("node"));
    let mut settings = Settings::read(&usable)?;
    if report
        .ok_or_add_mistake(settings.layout.check_no_overlap(None))
        .is_none()
    {
        settings.layout.state_dir = "/state".into();
    }
    make_up_flannels_values(&mut settings, report);
    report
        .checked
        .push("every setting of install and watch".into());
    Ok(settings)
}

/// Replaces flannel's subnet file by made-up values, if it is the vars file, because only a real
/// node has that file. Variables from the settings win over the made-up ones.
fn make_up_flannels_values(settings: &mut Settings, report: &mut CheckReport) {
    if settings
        .vars_file
        .take_if(|file| file == Path::new(DEFAULT_SUBNET_FILE))
        .is_none()
    {
        return;
    }
    let mut values = cni::parse_vars_file(format!("{MADE_UP_IPV4}{MADE_UP_IPV6}").as_bytes())
        .unwrap_or_default();
    values.extend(settings.variables.take().unwrap_or_default());
    settings.variables = Some(values);
    report.not_checked.push(format!(
        "a node's own values in {DEFAULT_SUBNET_FILE}: made-up ones stood in"
    ));
}

/// Returns true if the auth file and the CA file can be read or are not set, and adds a mistake for
/// each that cannot. An install would read them only once it downloads.
pub fn can_read_access_files(settings: &Settings, report: &mut CheckReport) -> bool {
    let auth = report.ok_or_add_mistake(
        settings
            .downloading
            .auth_file
            .as_deref()
            .map(settings::read_credentials)
            .transpose(),
    );
    let roots = report.ok_or_add_mistake(
        settings
            .downloading
            .ca_file
            .as_deref()
            .map(download::read_roots)
            .transpose(),
    );
    auth.is_some() && roots.is_some()
}

/// Returns true if a setting that chooses the archives is bad, or if a mistyped key may have been
/// meant to name a mirror. A default must not stand in for such a version or mirror.
pub fn has_doubtful_sources(layers: &Layers, settings: &Settings, may_download: bool) -> bool {
    let may_have_mistyped_mirror =
        may_download && !layers.faults.is_empty() && !settings.downloading.declares_mirror;
    may_have_mistyped_mirror
        || layers
            .check_groups(&[
                SettingGroup::Release,
                SettingGroup::Plugins,
                SettingGroup::Download,
                SettingGroup::Fetch,
            ])
            .is_err()
}
