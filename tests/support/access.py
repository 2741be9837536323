"""A token and certificates, for servers that listen beyond loopback."""

import subprocess
import urllib.request

TOKEN = "a-token-that-only-this-test-knows"


def certificate(folder, name, authority=None, host="127.0.0.1"):
    """Returns the files of a certificate and its key. With no `authority`, it signs itself."""
    files = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"
    if authority:
        command += "-CA", authority[0], "-CAkey", authority[1]
        command += "-addext", f"subjectAltName=IP:{host}", "-addext", "basicConstraints=CA:FALSE"
    subprocess.run(
        [*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


def scrape(url, token, context=None):
    """Fetches a metrics page that needs the token."""
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    with urllib.request.build_opener(*handlers).open(request) as page:
        return page.read().decode()
