package certs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"

	"google.golang.org/grpc/credentials"
)

// Client returns credentials for a server that is known by name, such as etcd:
// its certificate must bear ServerName, or else the host that was dialled.
func (s *Source) Client() credentials.TransportCredentials {
	return fresh(s.clientConfig)
}

// Peer returns credentials for dialling a rank. Ranks have changing addresses,
// so the certificate is checked against the CA and ServerName, not the host.
// Without a CA of its own it is Client, since a public CA signs for anyone.
func (s *Source) Peer() credentials.TransportCredentials {
	if s.files.CA == "" {
		return s.Client()
	}
	return fresh(func() *tls.Config {
		config := s.clientConfig()
		config.MinVersion = tls.VersionTLS13
		config.InsecureSkipVerify = true //nolint:gosec // VerifyConnection does it, without the host
		config.VerifyConnection = func(state tls.ConnectionState) error {
			return s.verify(state.PeerCertificates, config.RootCAs, x509.ExtKeyUsageServerAuth)
		}
		return config
	})
}

// Server returns a rank's credentials for accepting connections. A client's
// certificate must come from the CA and bear ServerName. If anonymous is true,
// a client may present none.
func (s *Source) Server(anonymous bool) credentials.TransportCredentials {
	return fresh(func() *tls.Config {
		m := s.current()
		config := &tls.Config{
			MinVersion:   tls.VersionTLS13,
			Certificates: m.own,
			ClientCAs:    m.roots,
			ClientAuth:   tls.RequireAndVerifyClientCert,
			// A resumed session would outlive a change of CA.
			SessionTicketsDisabled:      true,
			DynamicRecordSizingDisabled: true,
			VerifyConnection: func(state tls.ConnectionState) error {
				if len(state.PeerCertificates) == 0 || s.files.ServerName == "" {
					return nil
				}
				return state.PeerCertificates[0].VerifyHostname(s.files.ServerName)
			},
		}
		if anonymous {
			config.ClientAuth = tls.VerifyClientCertIfGiven
		}
		return config
	})
}

// CheckRank reports why other ranks with the same CA would refuse this
// certificate. It does not look at the signer, because theirs may differ.
func (s *Source) CheckRank() error {
	leaf := s.current().own[0].Leaf
	self := x509.NewCertPool()
	self.AddCert(leaf)
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		_, err := leaf.Verify(x509.VerifyOptions{
			Roots: self, DNSName: s.files.ServerName, KeyUsages: []x509.ExtKeyUsage{usage},
			CurrentTime: leaf.NotBefore, // a fresh certificate may be ahead of this clock
		})
		if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.IncompatibleUsage {
			return errors.New("a rank both dials and accepts: issue its certificate for serverAuth and clientAuth")
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (s *Source) clientConfig() *tls.Config {
	m := s.current()
	return &tls.Config{
		MinVersion:                  tls.VersionTLS12,
		RootCAs:                     m.roots,
		ServerName:                  s.files.ServerName,
		DynamicRecordSizingDisabled: true,
		// Present the certificate even to a server that names other
		// authorities, so that its refusal gives the real cause.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			if len(m.own) == 0 {
				return new(tls.Certificate), nil
			}
			return &m.own[0], nil
		},
	}
}

func (s *Source) verify(chain []*x509.Certificate, roots *x509.CertPool, usage x509.ExtKeyUsage) error {
	if len(chain) == 0 {
		return errors.New("the peer presented no certificate")
	}
	between := x509.NewCertPool()
	for _, c := range chain[1:] {
		between.AddCert(c)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{
		Roots: roots, Intermediates: between, DNSName: s.files.ServerName, KeyUsages: []x509.ExtKeyUsage{usage},
	})
	return err
}

// fresh is gRPC's TLS with a new configuration for every handshake.
type fresh func() *tls.Config

func (f fresh) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	config := f()
	if config.ServerName != "" {
		authority = config.ServerName // gRPC verifies the authority
	}
	return credentials.NewTLS(config).ClientHandshake(ctx, authority, raw)
}

func (f fresh) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return credentials.NewTLS(f()).ServerHandshake(raw)
}

func (fresh) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "tls"}
}

func (f fresh) Clone() credentials.TransportCredentials { return f }

func (fresh) OverrideServerName(string) error {
	return errors.New("the server name is fixed by the TLS settings")
}
