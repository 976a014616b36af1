// Package certtest issues certificates for tests.
package certtest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/certs"
)

// Name is the DNS name in an issued certificate.
const Name = "rankmesh"

// An Authority signs certificates.
type Authority struct {
	t    testing.TB
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// An Edit changes a certificate before it is signed.
type Edit func(*x509.Certificate)

// Expired makes a certificate that ended a minute ago.
func Expired(c *x509.Certificate) { c.NotAfter = time.Now().Add(-time.Minute) }

// Named replaces a certificate's names.
func Named(name string) Edit {
	return func(c *x509.Certificate) { c.DNSNames, c.IPAddresses = []string{name}, nil }
}

// New makes an authority.
func New(t testing.TB, edits ...Edit) *Authority {
	a := &Authority{t: t}
	a.cert, a.key = a.sign(append([]Edit{func(c *x509.Certificate) {
		c.Subject.CommonName = "test authority " + rand.Text()
		c.IsCA, c.BasicConstraintsValid, c.KeyUsage = true, true, x509.KeyUsageCertSign
	}}, edits...)...)
	return a
}

// Issue writes tls.crt, tls.key and ca.crt to a new directory. The certificate
// is good for both ends, for Name and for 127.0.0.1.
func (a *Authority) Issue(edits ...Edit) certs.Files {
	cert, key := a.sign(append([]Edit{func(c *x509.Certificate) {
		c.DNSNames, c.IPAddresses = []string{Name}, []net.IP{net.IPv4(127, 0, 0, 1)}
		c.KeyUsage = x509.KeyUsageDigitalSignature
		c.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
	}}, edits...)...)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	check(a.t, err)
	dir := a.t.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		check(a.t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	return certs.Files{
		Cert: write("tls.crt", "CERTIFICATE", cert.Raw),
		Key:  write("tls.key", "PRIVATE KEY", der),
		CA:   write("ca.crt", "CERTIFICATE", a.cert.Raw),
	}
}

func (a *Authority) sign(edits ...Edit) (*x509.Certificate, *ecdsa.PrivateKey) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(a.t, err)
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{Name}},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	for _, edit := range edits {
		edit(template)
	}
	parent, signer := a.cert, a.key
	if parent == nil {
		parent, signer = template, key
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	check(a.t, err)
	cert, err := x509.ParseCertificate(der)
	check(a.t, err)
	return cert, key
}

// Load is certs.Load for files that must be usable.
func Load(t testing.TB, files certs.Files) *certs.Source {
	t.Helper()
	source, err := certs.Load(files)
	if err != nil {
		t.Fatal(err)
	}
	return source
}

// Overwrite gives the file at path the joined contents of sources.
func Overwrite(t testing.TB, path string, sources ...string) {
	t.Helper()
	var text []byte
	for _, source := range sources {
		part, err := os.ReadFile(filepath.Clean(source))
		check(t, err)
		text = append(text, part...)
	}
	check(t, os.WriteFile(path, text, 0o600))
}

// Rotate replaces all the files of old with those of next.
func Rotate(t testing.TB, old, next certs.Files) {
	t.Helper()
	Overwrite(t, old.Cert, next.Cert)
	Overwrite(t, old.Key, next.Key)
	Overwrite(t, old.CA, next.CA)
}

// File writes text to a new file and returns its path.
func File(t testing.TB, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
