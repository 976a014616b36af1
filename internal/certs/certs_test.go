package certs_test

import (
	"bytes"
	"crypto/x509"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"

	"google.golang.org/grpc/credentials"

	"github.com/rankmesh/rankmesh/internal/certs"
	"github.com/rankmesh/rankmesh/internal/testing/certtest"
)

// shake returns both ends' errors from one handshake, in which the client
// believes that it dials authority.
func shake(t *testing.T, client, server credentials.TransportCredentials, authority string) error {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	accepted := make(chan error)
	go func() {
		raw, err := l.Accept()
		if err == nil {
			defer raw.Close()
			_, _, err = server.ServerHandshake(raw)
		}
		accepted <- err
	}()
	raw, err := new(net.Dialer).DialContext(t.Context(), "tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer raw.Close()
	_, _, err = client.ClientHandshake(t.Context(), authority, raw)
	return errors.Join(err, <-accepted)
}

func expect(t *testing.T, err error, cause string) {
	t.Helper()
	if (err == nil) != (cause == "") || err != nil && !strings.Contains(err.Error(), cause) {
		t.Errorf("got error %v, want %q", err, cause)
	}
}

func TestHandshake(t *testing.T) {
	ca, other := certtest.New(t), certtest.New(t)
	good := ca.Issue()
	named := func(f certs.Files) certs.Files { f.ServerName = certtest.Name; return f }
	foreign := other.Issue()
	foreign.CA = good.CA
	for name, c := range map[string]struct {
		client, server certs.Files
		cause          string
	}{
		"any address":           {good, ca.Issue(certtest.Named("elsewhere")), ""},
		"same name":             {named(good), named(ca.Issue()), ""},
		"server of another job": {named(good), ca.Issue(certtest.Named("elsewhere")), "valid for elsewhere"},
		"client of another job": {ca.Issue(certtest.Named("elsewhere")), named(good), "valid for elsewhere"},
		"foreign server":        {good, foreign, "unknown authority"},
		"foreign client":        {foreign, good, "unknown authority"},
		"no client certificate": {certs.Files{CA: good.CA}, good, "didn't provide a certificate"},
	} {
		t.Run(name, func(t *testing.T) {
			expect(t, shake(t, certtest.Load(t, c.client).Peer(), certtest.Load(t, c.server).Server(false), "192.0.2.7:1"), c.cause)
		})
	}
}

func TestClientChecksTheHost(t *testing.T) {
	files := certtest.New(t).Issue()
	source := certtest.Load(t, files)
	expect(t, shake(t, source.Client(), source.Server(false), "127.0.0.1:2379"), "")
	expect(t, shake(t, source.Client(), source.Server(false), "etcd:2379"), "not etcd")
	files.ServerName = certtest.Name
	expect(t, shake(t, certtest.Load(t, files).Client(), source.Server(false), "etcd:2379"), "")
}

func TestRotation(t *testing.T) {
	old, next := certtest.New(t), certtest.New(t)
	a, b := old.Issue(), old.Issue()
	source := certtest.Load(t, b)
	var log bytes.Buffer
	source.SetLogger(slog.New(slog.NewTextHandler(&log, nil)))
	client, server := certtest.Load(t, a).Peer(), source.Server(false)
	try := func(cause string) { t.Helper(); expect(t, shake(t, client, server, "x:1"), cause) }

	renewed := next.Issue()
	certtest.Overwrite(t, b.Cert, renewed.Cert)
	try("") // the key is still the old one, so the old pair stays
	try("")
	if n := strings.Count(log.String(), "keeping the previous"); n != 1 {
		t.Errorf("warned %d times: %s", n, &log)
	}
	certtest.Overwrite(t, b.Key, renewed.Key)
	try("unknown authority")
	certtest.Overwrite(t, a.CA, a.CA, renewed.CA)
	try("")
	certtest.Overwrite(t, b.CA, renewed.CA)
	try("unknown authority")
	certtest.Rotate(t, a, next.Issue())
	try("")
	certtest.Rotate(t, b, next.Issue(certtest.Expired))
	try("expired")
}

func TestLoad(t *testing.T) {
	ca := certtest.New(t)
	good, second := ca.Issue(), ca.Issue()
	typed := func(path string) string {
		text, err := os.ReadFile(path)
		expect(t, err, "")
		return certtest.File(t, "\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n"))
	}
	certtest.Load(t, certs.Files{Cert: typed(good.Cert), Key: typed(good.Key), CA: typed(good.CA)})

	for _, c := range []struct {
		files       certs.Files
		part, cause string
	}{
		{certs.Files{CA: good.CA + ".absent"}, "CA", "no such file"},
		{certs.Files{CA: good.Key}, "CA", "no PEM certificate"},
		{certs.Files{Cert: good.Key, Key: good.Cert}, "CERT", "no PEM certificate"},
		{certs.Files{Cert: good.Cert, Key: second.Key}, "KEY", "does not match"},
		{ca.Issue(certtest.Expired), "CERT", "expired on"},
	} {
		if _, err := certs.Load(c.files); err == nil || err.Part != c.part || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("got %v, want %s: %s", err, c.part, c.cause)
		}
	}
}

func TestCheckRank(t *testing.T) {
	ca := certtest.New(t)
	files := ca.Issue()
	expect(t, certtest.Load(t, files).CheckRank(), "")
	files.ServerName = "elsewhere"
	expect(t, certtest.Load(t, files).CheckRank(), "not elsewhere")
	files = ca.Issue(func(c *x509.Certificate) { c.ExtKeyUsage = c.ExtKeyUsage[:1] })
	expect(t, certtest.Load(t, files).CheckRank(), "clientAuth")
}
