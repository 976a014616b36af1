package settings

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

var hostName = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*\.?$`)

// HostPort splits host, host:port, :port or a bare port. An IPv6 address needs
// brackets only before a port. A part that is absent comes back empty.
func HostPort(s string) (host, port string, err error) {
	s = Trim(s)
	if scheme, rest, ok := strings.Cut(s, "://"); ok {
		if !slices.Contains([]string{"tcp", "grpc", "http", "https"}, strings.ToLower(scheme)) {
			return "", "", fmt.Errorf("want host:port, not a %q address", scheme)
		}
		s = rest
	}
	s = strings.TrimRight(s, "/")
	if _, err := netip.ParseAddr(s); err == nil {
		return s, "", nil
	}
	switch {
	case s == "":
		return "", "", errors.New("the address is empty")
	case strings.Contains(s, "/"):
		return "", "", errors.New("want host:port, without a path")
	case strings.Trim(s, "0123456789") == "":
		port = s
	case s[0] == '[' && s[len(s)-1] == ']':
		host = s[1 : len(s)-1]
	case !strings.Contains(s, ":"):
		host = s
	default:
		if host, port, err = net.SplitHostPort(s); err != nil || port == "" {
			return "", "", errors.New("want host:port, or [address]:port for IPv6")
		}
	}
	if port != "" {
		n, err := strconv.ParseUint(port, 10, 16)
		if err != nil {
			return "", "", fmt.Errorf("the port %q is not a number from 0 to 65535", port)
		}
		port = strconv.FormatUint(n, 10)
	}
	if _, err := netip.ParseAddr(host); err != nil && host != "" {
		if !hostName.MatchString(host) || strings.Trim(host, "0123456789.") == "" {
			return "", "", fmt.Errorf("%q is neither a host name nor an IP address", host)
		}
	}
	return host, port, nil
}

// Listen parses an address to listen on. Without a port it asks for a free
// one, and without a host, or with *, for every interface.
func Listen(s string) (string, error) {
	host, port, err := HostPort(strings.TrimPrefix(Trim(s), "*"))
	if err != nil {
		return "", err
	}
	if port == "" {
		port = "0"
	}
	return net.JoinHostPort(host, port), nil
}

// Socket parses the path of a Unix socket, with or without gRPC's unix: prefix.
func Socket(s string) (string, error) {
	s = strings.TrimPrefix(strings.TrimPrefix(Trim(s), "unix://"), "unix:")
	switch {
	case s == "":
		return "", errors.New("the path is empty")
	case s[0] == '@':
		return "", errors.New("an abstract socket has no file permissions; give a path")
	case len(s) > 103:
		return "", errors.New("the path of a Unix socket may have at most 103 bytes")
	}
	return s, nil
}

// Endpoints parses etcd's addresses, separated by commas, semicolons or
// spaces, into host:port. The port defaults to 2379. The scheme is "http",
// "https", or empty if no endpoint states one.
func Endpoints(s string) (endpoints []string, scheme string, err error) {
	separator := func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) }
	for _, field := range strings.FieldsFunc(Trim(s), separator) {
		field = Trim(field)
		if given, _, ok := strings.Cut(strings.ToLower(field), "://"); ok && strings.HasPrefix(given, "http") {
			if scheme != "" && scheme != given {
				return nil, "", errors.New("the endpoints mix http and https; use one")
			}
			scheme = given
		}
		host, port, err := HostPort(field)
		switch {
		case err != nil:
			return nil, "", fmt.Errorf("endpoint %q: %w", field, err)
		case host == "" || port == "0":
			return nil, "", fmt.Errorf("endpoint %q: want host or host:port, such as 127.0.0.1:2379", field)
		case port == "":
			port = "2379"
		}
		if endpoint := net.JoinHostPort(host, port); !slices.Contains(endpoints, endpoint) {
			endpoints = append(endpoints, endpoint)
		}
	}
	if len(endpoints) == 0 {
		return nil, "", errors.New("it lists no endpoint")
	}
	return endpoints, scheme, nil
}

// Loopback reports whether host says "this machine" outright. A name that
// merely resolves to a loopback address does not.
func Loopback(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
