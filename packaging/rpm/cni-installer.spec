# Packs a tree that scripts/package has laid out. It defines `tree` and `package_version`.

# The files go in as they are, and the same ones give the same package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
# Every rpm since RHEL 6 reads these, also in FIPS mode.
%global _binary_payload w6.xzdio
%global _binary_filedigest_algorithm 8

Name: cni-installer
Version: %{package_version}
Release: 1
Summary: Keeps a node's CNI plugins and network config as declared
License: Apache-2.0
AutoReqProv: no

%description
Downloads and verifies the CNI plugins, installs them and the network config
atomically, and repairs both when they drift. It runs once or as a service.

Installing this package changes nothing in the node's networking. That begins
with "cni-installer install" or "systemctl enable --now cni-installer".

%install
cp -a "%{tree}/." "%{buildroot}"

%post
# Never enables or starts the service. An upgrade restarts one that is running.
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  if [ "$1" -gt 1 ]; then
    systemctl try-restart cni-installer.service || true
  fi
fi

%preun
# The plugins, the network config and /var/lib/cni-installer stay, since pods depend on them.
if [ "$1" -eq 0 ]; then
  if [ -d /run/systemd/system ]; then
    systemctl stop cni-installer.service || true
  fi
  rm -f /etc/systemd/system/multi-user.target.wants/cni-installer.service
fi

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,-)
%dir /etc/cni-installer
%config(noreplace) /etc/cni-installer/config.toml
/usr/bin/cni-installer
/usr/lib/systemd/system/cni-installer.service
/usr/lib/systemd/system-preset/80-cni-installer.preset
/usr/share/bash-completion/completions/cni-installer
/usr/share/fish/vendor_completions.d/cni-installer.fish
/usr/share/zsh/site-functions/_cni-installer
%doc /usr/share/man/man1/*
%license /usr/share/licenses/cni-installer
