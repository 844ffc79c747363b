#!/usr/bin/env bash
# Makes the certificates for a router and its workers, valid for a year:
#
#   deploy/make-certificates.sh DIR HOST...
#
# Each HOST is a name or an IP address as --workers will spell it, or a pattern such as '*.example.com'.
# An authority that DIR already has is kept. To renew the others or to add a host, run this again with every host.
set -euo pipefail

if [[ $# -lt 2 ]]; then
  echo "usage: $0 DIR HOST..." >&2
  exit 2
fi
dir=$1
shift
names=()
for host in "$@"; do
  if [[ $host =~ ^([0-9.]+|[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*)$ ]]; then
    names+=("IP:$host")
  elif [[ $host =~ ^(\*\.)?[A-Za-z0-9._-]+$ ]]; then
    names+=("DNS:$host")
  else
    echo "$0: '$host' is no host name or IP address; leave out any port" >&2
    exit 2
  fi
done
umask 077
mkdir -p -- "$dir"
cd -- "$dir"

# issue NAME DAYS EXTENSIONS SIGNER...
issue() {
  openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$1.key"
  openssl req -new -key "$1.key" -subj "/CN=pypto-serving $1" -out "$1.request"
  openssl x509 -req -in "$1.request" -days "$2" -set_serial "0x$(openssl rand -hex 16)" \
    -extfile <(printf '%b\n' "$3") "${@:4}" -out "$1.crt"
  rm "$1.request"
}

if [[ ! -e ca.crt ]]; then
  issue ca 3650 'basicConstraints=critical,CA:TRUE\nkeyUsage=critical,keyCertSign' -signkey ca.key
elif [[ ! -e ca.key ]]; then
  echo "$0: $dir has ca.crt, but not the ca.key to sign with" >&2
  exit 2
fi
# Each is good for one role only, so a worker's key cannot command other workers.
signer=(-CA ca.crt -CAkey ca.key)
issue router 365 'extendedKeyUsage=clientAuth\nsubjectAltName=DNS:router' "${signer[@]}"
issue worker 365 "extendedKeyUsage=serverAuth\nsubjectAltName=$(IFS=,; echo "${names[*]}")" "${signer[@]}"
