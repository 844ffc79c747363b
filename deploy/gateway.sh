#!/usr/bin/env bash
# Puts nginx 1.22 or later in front of some servers, with the configuration in gateway.conf:
#
#   deploy/gateway.sh http://host1:8000 http://host2:8000 --host 0.0.0.0 --port 30000
#
# --busy N is how many open requests a server may have before prompts that it has cached go to another one.
# SIGTERM lets the open requests finish.
set -euo pipefail
PATH=$PATH:/usr/sbin

# No message repeats an argument, which could be a misplaced key.
refuse() {
  printf '%s\n' "$0: $1" "usage: $0 http://HOST:PORT... [--host 127.0.0.1] [--port 30000] [--busy 32]" >&2
  exit 2
}

servers=() host=127.0.0.1 port=30000 busy=32
name='([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])'
while [[ $# -gt 0 ]]; do
  case $1 in
    --host=* | --port=* | --busy=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --host | --port | --busy)
      [[ $# -ge 2 ]] || refuse "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift 2
      ;;
    *)
      [[ $1 =~ ^http://($name(:[0-9]+)?)/?$ ]] || refuse "an argument is neither a server's URL nor one of these flags"
      servers+=("${BASH_REMATCH[1]}")
      shift
      ;;
  esac
done
[[ $host != *:* || $host == \[* ]] || host=[$host]
[[ ${#servers[@]} -gt 0 ]] || refuse "name at least one server"
[[ $host =~ ^$name$ ]] || refuse "--host: expected a name or an address"
[[ $port =~ ^[1-9][0-9]{0,4}$ && $port -le 65535 ]] || refuse "--port: expected a number from 1 to 65535"
[[ $busy =~ ^[1-9][0-9]{0,5}$ ]] || refuse "--busy: expected a number from 1 to 999999"
command -v nginx >/dev/null || refuse "nginx is not installed"

folder=$(mktemp -d)
trap 'rm -rf -- "$folder"' EXIT
cp -- "$(dirname -- "$(realpath -- "$0")")/gateway.conf" "$folder"
cd -- "$folder"
printf 'listen %s:%s ipv6only=off;\n' "$host" "$port" >listen.conf
printf "server %s max_conns=$busy fail_timeout=5s;\n" "${servers[@]}" >by-prompt.conf
printf 'server %s max_fails=0;\n' "${servers[@]}" >by-load.conf

user=
if [[ $EUID == 0 ]]; then
  # The worker gives up root, and still has to reach its folder for large bodies.
  user="user nobody $(id -gn nobody);"
  chmod 711 .
fi
ulimit -n "$(ulimit -Hn)"

nginx -p "$folder/" -c gateway.conf -e stderr -g "$user" &
nginx=$!
trap 'kill -QUIT $nginx' TERM INT
# A signal ends the wait before nginx has ended.
until wait $nginx; do
  kill -0 $nginx 2>/dev/null || exit 1
done
