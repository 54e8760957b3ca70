#!/usr/bin/env bash
# Installs the units and their settings for the current user, and starts nothing.
# Run again, it keeps secrets and every file you may have edited, and renews the rest.
set -euo pipefail
shopt -s nullglob
umask 022 # the containers read these files as other users
cd "$(dirname "$0")"

setup=${1:-}
if [[ ! -f $setup/gateway.yaml ]]; then
  echo "usage: $0 extraction|retrieval" >&2
  exit 2
fi
config=${XDG_CONFIG_HOME:-$HOME/.config}/spyre-gateway
units=${XDG_CONFIG_HOME:-$HOME/.config}/containers/systemd
mkdir -p "$config"/{gateway,engines,health,prometheus} "$units"

copy_once() {
  local target
  target=$2/$(basename "$1")
  if [[ ! -e $target ]]; then
    install -m 644 "$1" "$target"
  elif [[ $2 == "$units" ]] && ! cmp -s "$1" "$target"; then
    echo "Kept $target, which differs from $PWD/$1"
  fi
}

for file in units/*; do copy_once "$file" "$units"; done
if [[ ! -e $config/gateway/gateway.yaml ]]; then
  install -m 644 "$setup"/engines/*.env "$config/engines"
  install -m 644 "$setup/gateway.yaml" "$config/gateway"
fi
copy_once ../monitoring/prometheus.yaml "$config/prometheus"
copy_once ../monitoring/alerts.yaml "$config/prometheus"
install -m 644 ../engine-health/engine_health.py "$config/health"
cp -R --no-preserve=mode ../monitoring/grafana "$config"

for file in "$config"/engines/*.env; do
  ln -sf spyre-engine@.container "$units/spyre-engine@$(basename "$file" .env).container"
  if grep -qx 'AIU_PCIE_IDS=' "$file"; then echo "Name this engine's cards in $file"; fi
done

for secret in spyre-admin-key spyre-engine-key spyre-grafana-password; do
  if ! podman secret exists "$secret"; then
    od -An -N24 -tx1 /dev/urandom | tr -d ' \n' | podman secret create "$secret" - >/dev/null
  fi
done
echo "Installed. The gateway's settings are in $config/gateway/gateway.yaml"
