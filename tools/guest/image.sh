# shellcheck shell=bash
# Makes what a guest boots from, out of Debian's kernel packages. Nothing is installed on the host.
#
#   IMAGE/vmlinux    the kernel
#   IMAGE/modules/   its modules, which the guest loads on demand
#   IMAGE/initrd     just enough to reach the host's files

# dependency_of PACKAGE PATTERN: the first package that PACKAGE depends on whose name matches.
dependency_of() {
  apt-cache show --no-all-versions "$1" | sed -n 's/^Depends: //p' | tr ',|' '\n' |
    awk -v pattern="$2" '$1 ~ pattern && !found { print $1; found = 1 }'
}

# Downloads packages and spreads their files under ./root.
extract_packages() {
  local package
  apt-get -o APT::Sandbox::User="$(id -un)" download "$@"
  for package in ./*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x -C root --keep-directory-symlink \
      --exclude='*/kernel/sound' --exclude='*/kernel/drivers/'{gpu,media,scsi,usb,'net/*/*'}
    rm "$package"
  done
}

# An emulated CPU takes seconds to unpack a kernel, and QEMU can boot the ELF file inside it directly.
unpack_kernel() {
  local start
  start=$(LC_ALL=C grep -aobP '\xfd7zXZ\x00' "$1" | awk -F: 'NR == 1 { print $1 }') || true
  if [[ -z $start ]] || ! xz --decompress --single-stream < <(tail -c "+$((start + 1))" "$1") >"$2"; then
    cp "$1" "$2"
  fi
}

# Debian does not ship the Soft-iWARP driver, so it is compiled from the source of the same kernel.
add_siw_driver() {
  local release=$1 headers=linux-headers-$1 source version
  source=linux-source-$(grep -oE '^[0-9]+\.[0-9]+' <<<"$release")
  version=$(apt-cache show --no-all-versions "$headers" | sed -n 's/^Version: //p')
  extract_packages "$source=$version" "$headers" \
    "$(dependency_of "$headers" '-common$')" "$(dependency_of "$headers" '^linux-kbuild-')"

  local driver=$source/drivers/infiniband/sw/siw
  tar -x --use-compress-program='xz -T0' --occurrence -f "root/usr/src/$source.tar.xz" "$driver"
  make -j"$(nproc)" -f "$PWD/root/usr/src/$(dependency_of "$headers" '-common$')/Makefile" \
    -C "root/usr/src/$headers" KBUILD_OUTPUT="$PWD/root/usr/src/$headers" M="$PWD/$driver" \
    CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
  objcopy --strip-debug "$driver/siw.ko" "root/lib/modules/$release/kernel/siw.ko"
}

# make_initrd RELEASE INIT: writes the archive to standard output.
make_initrd() {
  local verb module count=10
  mkdir -p initrd/{bin,drivers}
  cp /bin/busybox initrd/bin/
  install -m 755 "$2" initrd/init
  # Numbered, so that the guest loads them in the order of their dependencies.
  modprobe --config /dev/null --dirname root --set-version "$1" --show-depends --all \
    virtio_pci virtio_console 9pnet_virtio 9p overlay >load-order
  while read -r verb module _; do
    [[ $verb == insmod ]] || continue
    count=$((count + 1))
    xzcat --force "$module" >"initrd/drivers/$count.ko"
  done < <(awk '!listed[$0]++' load-order)
  (cd initrd && find . | busybox cpio -o -H newc -R 0:0)
}

# make_image DRIVER INIT IMAGE: works in the current directory, which must be empty and on IMAGE's file system.
make_image() {
  local driver=$1 init=$2 image=$3 package release
  package=$(dependency_of linux-image-amd64 '^linux-image-[0-9]') || true
  if [[ -z $package ]]; then
    echo "apt does not know linux-image-amd64: the guest needs Debian on x86-64, after 'apt-get update'" >&2
    return 1
  fi
  release=${package#linux-image-}

  mkdir -p root/usr/lib image
  ln -s usr/lib root/lib
  extract_packages "$package"
  if [[ $driver == siw ]]; then add_siw_driver "$release"; fi
  depmod --basedir root "$release"

  unpack_kernel "root/boot/vmlinuz-$release" image/vmlinux
  make_initrd "$release" "$init" >image/initrd
  mv root/lib/modules image/modules
  mv image "$image"
}
