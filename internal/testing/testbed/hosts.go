//go:build linux

package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
)

// Hosts are the throwaway hosts of bench/testhosts. A nil *Hosts stands for
// this machine's loopback.
type Hosts struct{ holder *Process }

// Bridge is the place beside the hosts, where etcd runs.
const Bridge = -1

// NewHosts makes count hosts that each send at rate, such as "1gbit" or "none".
func NewHosts(ctx context.Context, programs *Programs, count int, rate string) (*Hosts, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("throwaway hosts are network namespaces, which only root can make")
	}
	script := filepath.Join(programs.Root, "bench", "testhosts")
	holder, err := Start("testhosts", nil, script, strconv.Itoa(count), rate, "sh", "-c", "echo ready; exec cat")
	if err != nil {
		return nil, err
	}
	if _, err := holder.Await(ctx, "^ready$"); err != nil {
		holder.Kill()
		return nil, err
	}
	return &Hosts{holder}, nil
}

func (h *Hosts) Close() {
	if h != nil {
		h.holder.Kill()
	}
}

// Address returns the IP address of a host or of the Bridge.
func (h *Hosts) Address(host int) string {
	switch {
	case h == nil:
		return "127.0.0.1"
	case host == Bridge:
		return "10.77.0.254"
	}
	return "10.77.0." + strconv.Itoa(host+1)
}

// On returns a command line that runs argv on the network of a host or of the
// Bridge, as the same process.
func (h *Hosts) On(host int, argv ...string) []string {
	if h == nil {
		return argv
	}
	network := h.proc("ns/net")
	if host != Bridge {
		network = h.proc("root/run/netns/h" + strconv.Itoa(host))
	}
	return append([]string{"nsenter", "--net=" + network}, argv...)
}

// Within returns a command line that runs argv as if it were testhosts's own
// command, for launchers that move their ranks to the hosts themselves.
func (h *Hosts) Within(argv ...string) []string {
	if h == nil {
		return argv
	}
	return append([]string{"nsenter", "--net=" + h.proc("ns/net"), "--mount=" + h.proc("ns/mnt"),
		"--pid=" + h.proc("ns/pid_for_children")}, argv...)
}

func (h *Hosts) proc(file string) string { return fmt.Sprintf("/proc/%d/%s", h.holder.PID(), file) }

// Run runs a command to its end on a host or on the Bridge.
func (h *Hosts) Run(ctx context.Context, host int, argv ...string) error {
	if h == nil {
		return errors.New("only throwaway hosts may be reconfigured")
	}
	p, err := Start(argv[0], nil, h.On(host, argv...)...)
	if err != nil {
		return err
	}
	defer p.Kill()
	return p.Succeed(ctx)
}

// Cut disconnects a host without a reset.
func (h *Hosts) Cut(ctx context.Context, host int) error {
	return h.Run(ctx, Bridge, "ip", "link", "set", "v"+strconv.Itoa(host), "down")
}

// Separate silently drops the packets between two hosts. It needs nftables.
func (h *Hosts) Separate(ctx context.Context, a, b int) error {
	for host, other := range map[int]int{a: b, b: a} {
		rules := "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; " +
			"add rule ip cut in ip saddr " + h.Address(other) + " drop"
		if err := h.Run(ctx, host, "nft", rules); err != nil {
			return err
		}
	}
	return nil
}
