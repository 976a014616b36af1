package cleanup

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"
)

const accountDir = "/var/run/secrets/kubernetes.io/serviceaccount/"

var errNotFound = errors.New("not found")

// An API is a Kubernetes API server. Four requests do not justify a dependency
// on client-go.
type API struct {
	URL       string
	TokenFile string // read for each request, since the kubelet renews it
	Client    *http.Client
}

// InCluster returns the API server of the pod that this process runs in.
func InCluster() (API, error) {
	authority, err := os.ReadFile(accountDir + "ca.crt")
	if err != nil {
		return API{}, fmt.Errorf("this needs a pod with a service account: %w", err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	return API{
		URL:       "https://" + net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")),
		TokenFile: accountDir + "token",
		Client:    &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}, nil
}

// call sends a request, whose body is a merge patch or empty, and decodes the reply.
func call[Reply any](ctx context.Context, api API, method, path, patch string) (reply Reply, err error) {
	token, err := os.ReadFile(api.TokenFile)
	if err != nil {
		return reply, err
	}
	request, err := http.NewRequestWithContext(ctx, method, api.URL+path, strings.NewReader(patch))
	if err != nil {
		return reply, err
	}
	request.Header.Set("Authorization", "Bearer "+string(token))
	if patch != "" {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := api.Client.Do(request)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode == http.StatusNotFound:
		return reply, errNotFound
	case response.StatusCode >= http.StatusMultipleChoices:
		text, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10)) // the status is the error
		return reply, fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
	err = json.NewDecoder(response.Body).Decode(&reply)
	return reply, err
}
