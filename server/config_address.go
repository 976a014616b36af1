package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rankmesh/rankmesh/internal/fault"
	"github.com/rankmesh/rankmesh/internal/settings"
)

const lookupTimeout = 5 * time.Second

// parseAdvertise returns host:port, where port 0 stands for the bound port.
func parseAdvertise(s string) (string, error) {
	host, port, err := settings.HostPort(s)
	if err != nil {
		return "", err
	}
	if host == "" || net.ParseIP(host).IsUnspecified() {
		return "", errors.New("other ranks cannot dial that; give this machine's address, or leave it unset")
	}
	return net.JoinHostPort(host, cmp.Or(port, "0")), nil
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address) // resolve has checked it
	return host
}

// defaultListen opens no port to the network for a job that is all on loopback.
func (c Config) defaultListen() string {
	host, port, err := net.SplitHostPort(c.Advertise)
	switch {
	case err == nil && settings.Loopback(host):
		return c.Advertise
	case err == nil:
		return ":" + port
	case slices.ContainsFunc(c.Etcd, func(e string) bool { return !settings.Loopback(hostOf(e)) }):
		return ":0"
	}
	return "127.0.0.1:0"
}

// advertised returns the host:port at which other ranks reach the listener.
func (c Config) advertised(ctx context.Context, bound net.Addr) (string, error) {
	return c.advertisedOn(ctx, bound, network{route: route, interfaces: net.InterfaceAddrs})
}

// network is what choosing an address needs to know about the machine.
type network struct {
	// route returns the local address from which host:port is reached.
	route      func(ctx context.Context, address string) (netip.Addr, error)
	interfaces func() ([]net.Addr, error)
}

func (c Config) advertisedOn(ctx context.Context, bound net.Addr, n network) (string, error) {
	listening, err := netip.ParseAddrPort(bound.String())
	if err != nil {
		return "", fmt.Errorf("rankmesh: listening on %q: %w", bound, err)
	}
	port := strconv.Itoa(int(listening.Port()))

	if c.Advertise != "" {
		host, given, _ := net.SplitHostPort(c.Advertise)
		if given != "0" {
			port = given
		}
		address := net.JoinHostPort(host, port)
		// A name that does not resolve yet is fine: a pod's appears late.
		if from, err := n.route(ctx, address); err == nil && from.IsLoopback() {
			return address, c.checkLoopback(ctx, n, "ADVERTISE", host)
		}
		return address, nil
	}
	if ip := listening.Addr(); ip.IsLoopback() {
		return listening.String(), c.checkLoopback(ctx, n, "LISTEN", hostOf(c.Listen))
	} else if !ip.IsUnspecified() {
		return listening.String(), nil
	}
	if len(c.Etcd) == 0 {
		return net.JoinHostPort("127.0.0.1", port), nil
	}

	ip, endpoint, err := c.routeToEtcd(ctx, n)
	if err == nil && ip.IsLoopback() && !settings.Loopback(hostOf(endpoint)) {
		// etcd is on this machine under a name that others may reach it by.
		ip, err = n.onlyAddress(ip, endpoint)
	}
	if err != nil {
		return "", err
	}
	return net.JoinHostPort(ip.String(), port), nil
}

// checkLoopback refuses a name that leads to loopback by accident, as the host
// name does on Debian, when etcd and so perhaps other ranks are elsewhere.
func (c Config) checkLoopback(ctx context.Context, n network, setting, host string) error {
	if settings.Loopback(host) || len(c.Etcd) == 0 {
		return nil
	}
	ip, _, err := c.routeToEtcd(ctx, n)
	if err != nil || ip.IsLoopback() {
		return err
	}
	return fault.Invalid("%s resolves to a loopback address here, which other hosts cannot reach; leave it unset, or use %v",
		settings.Describe(setting, host), ip)
}

// routeToEtcd returns the local address that reaches an endpoint, preferring
// one that leaves the machine. It waits for names that do not resolve yet.
func (c Config) routeToEtcd(ctx context.Context, n network) (ip netip.Addr, endpoint string, err error) {
	var cause error
	for attempt := 1; ; attempt++ {
		for _, e := range c.Etcd {
			from, err := n.route(ctx, e)
			switch {
			case err == nil && !from.IsLoopback():
				return from, e, nil
			case err == nil:
				ip, endpoint = from, e
			case cause == nil || ctx.Err() == nil:
				cause = err
			}
		}
		if ip.IsValid() {
			return ip, endpoint, nil
		}
		endpoints := strings.Join(c.Etcd, ",")
		if attempt%40 == 4 {
			c.Logger.Warn("waiting for a route to etcd", "endpoints", endpoints, "error", cause)
		}
		select {
		case <-time.After(250 * time.Millisecond):
		case <-ctx.Done():
			return ip, "", fmt.Errorf("rankmesh: cannot reach etcd at %s (%w); check RANKMESH_ETCD: %w", endpoints, cause, ctx.Err())
		}
	}
}

// onlyAddress returns the machine's one outward address, or loopback if it has
// none. It does not guess among several: the first is often a bridge.
func (n network) onlyAddress(loopback netip.Addr, endpoint string) (netip.Addr, error) {
	addrs, err := n.interfaces()
	if err != nil {
		return loopback, fmt.Errorf("rankmesh: set RANKMESH_ADVERTISE, as this machine's addresses are unknown: %w", err)
	}
	var found []netip.Addr
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() {
			found = append(found, p.Addr())
		}
	}
	if slices.ContainsFunc(found, netip.Addr.Is4) {
		found = slices.DeleteFunc(found, netip.Addr.Is6)
	}
	switch len(found) {
	case 0:
		return loopback, nil
	case 1:
		return found[0], nil
	}
	return loopback, fault.Invalid("etcd's name in %q resolves to a loopback address here, which other hosts cannot reach; "+
		"set RANKMESH_ADVERTISE to one of %v", endpoint, found)
}

// route asks the kernel: connecting a UDP socket sends nothing.
func route(ctx context.Context, address string) (netip.Addr, error) {
	conn, err := (&net.Dialer{Timeout: lookupTimeout}).DialContext(ctx, "udp", address)
	if err != nil {
		return netip.Addr{}, err
	}
	local, err := netip.ParseAddrPort(conn.LocalAddr().String())
	return local.Addr(), errors.Join(err, conn.Close())
}
