# shellcheck shell=bash
# Functions that the set-up scripts share. They work on Debian and Ubuntu.

fail() {
    echo "$*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        echo "Running with sudo: $*" >&2
        sudo "$@"
    else
        fail "sudo is not installed. Run this as root, and then try again: $*"
    fi
}

# Installs those of the packages that are missing, and upgrades none.
install_packages() {
    command -v dpkg-query >/dev/null || fail "The tests can set themselves up only on Debian and Ubuntu."
    local package missing=()
    for package in "$@"; do
        # shellcheck disable=SC2016  # dpkg-query expands the field.
        dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null |
            grep --line-regexp installed >/dev/null || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0
    echo "Installing system packages: ${missing[*]}" >&2
    as_root sh -c "apt-get update -qq; DEBIAN_FRONTEND=noninteractive \
apt-get install -qq --no-install-recommends --no-upgrade ${missing[*]}"
}

# unpack_packages FOLDER PACKAGE...
# Extracts packages without installing them, so that none of their services is started.
unpack_packages() {
    local folder=$1 archive
    shift
    mkdir -p "$folder"
    if ! (cd "$folder" && apt-get download -qq "$@" 2>/dev/null); then
        # The package lists are missing or out of date.
        as_root apt-get update -qq
        (cd "$folder" && apt-get download -qq "$@")
    fi
    for archive in "$folder"/*.deb; do
        dpkg-deb --extract "$archive" "$folder"
        rm "$archive"
    done
}

has_image() {
    [[ $(docker images --quiet "$1") ]]
}

# Succeeds if the engine has the image or can pull it.
get_image() {
    has_image "$1" || docker pull --quiet "$1" >&2
}

# copy_from_image IMAGE FILE DESTINATION
copy_from_image() {
    local container
    # The container is never started, but an image without a command needs one to be created.
    container=$(docker create "$1" "$2")
    docker cp --follow-link "$container:$2" "$3"
    docker rm --volumes "$container" >/dev/null
}

# conda_install FOLDER ARGUMENT...
# Installs packages from conda-forge. Without micromamba on the PATH, it is taken from its image.
conda_install() {
    local image=mambaorg/micromamba:2 micromamba=micromamba output
    if ! command -v $micromamba >/dev/null; then
        get_image $image || fail "Docker cannot pull images. Fix that, or install micromamba" \
            "so that the programs can be taken from conda-forge."
        mkdir -p target
        micromamba=target/micromamba
        copy_from_image $image /bin/micromamba $micromamba
    fi
    # With --quiet, micromamba would not print its errors either.
    output=$($micromamba create --yes --override-channels --channel conda-forge --prefix "$@" 2>&1) ||
        fail "$output"
}
